// The worker process for redsync, rueidislock and etcd's lock. ../src/protocol.rs describes its protocol.
package main

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"log"
	"os"
	"strconv"
	"sync"
	"syscall"
	"time"

	"github.com/redis/go-redis/v9"
)

// A waiter that missed its wake-up is cancelled this long after the window has closed.
const cancelAfter = 2 * time.Second

type job struct {
	lock, setting, address, key string
	tasks                       int
	contended                   bool
}

type window struct{ start, open, close time.Time }

type measurements struct {
	locks, bodies int
	waits         []time.Duration
}

func main() {
	input := bufio.NewReader(os.Stdin)
	for {
		var j job
		var verb string
		_, err := fmt.Fscanln(input, &verb, &j.lock, &j.setting, &j.address, &j.tasks, &j.key, &j.contended)
		if err == io.EOF {
			return
		}
		check(err)
		acquire, store := lockFor(j), bodyClient(j.address)
		fmt.Println("ready")

		var start, open, end int64
		_, err = fmt.Fscanln(input, &verb, &start, &open, &end)
		check(err)
		now := time.Now()
		at := func(micros int64) time.Time { return now.Add(time.UnixMicro(micros).Sub(now)) }
		fmt.Println(run(j, acquire, store, window{at(start), at(open), at(end)}))
	}
}

func run(j job, acquire lock, store *redis.Client, w window) string {
	results := make([]measurements, j.tasks)
	var tasks sync.WaitGroup
	for task := range results {
		key, body := fmt.Sprint(j.key, ":", task), func() {}
		if j.contended {
			key, body = j.key, func() { increment(store, j.key+":count") }
		}
		tasks.Go(func() { results[task] = runTask(acquire, key, body, w) })
	}
	time.Sleep(time.Until(w.open))
	cpu := cpuTime()
	time.Sleep(time.Until(w.close))
	cpu = cpuTime() - cpu
	tasks.Wait()

	var locks, bodies int
	var waits []byte
	for _, t := range results {
		locks += t.locks
		bodies += t.bodies
		for _, wait := range t.waits {
			waits = strconv.AppendInt(append(waits, ' '), wait.Microseconds(), 10)
		}
	}
	return fmt.Sprintf("done %d %d %d%s", locks, bodies, cpu.Microseconds(), waits)
}

func runTask(acquire lock, key string, body func(), w window) (t measurements) {
	// The context has no deadline, because rueidislock would use it as the length of the lease.
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	defer time.AfterFunc(time.Until(w.close)+cancelAfter, cancel).Stop()

	time.Sleep(time.Until(w.start))
	for requested := time.Now(); requested.Before(w.close); requested = time.Now() {
		release := acquire(ctx, key)
		granted := time.Now()
		if release != nil {
			body()
			release()
			t.bodies++
		}
		if !granted.Before(w.close) {
			t.waits = append(t.waits, w.close.Sub(requested))
		} else if !granted.Before(w.open) {
			t.locks++
			t.waits = append(t.waits, granted.Sub(requested))
		}
	}
	return t
}

func increment(store *redis.Client, counter string) {
	count, err := store.Get(context.Background(), counter).Int64()
	check(err)
	check(store.Set(context.Background(), counter, count+1, 0).Err())
}

func cpuTime() time.Duration {
	var usage syscall.Rusage
	check(syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
