// Drives redsync and rueidislock. The protocol is described in ../src/protocol.rs.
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

// How long after the window a waiter that missed its wake-up is called off.
const grace = 2 * time.Second

type job struct {
	lock, setting, address, key string
	tasks                       int
	hot                         bool
}

type window struct{ start, open, close time.Time }

type tally struct {
	locks, bodies int
	waits         []time.Duration
}

func main() {
	input := bufio.NewReader(os.Stdin)
	for {
		var j job
		var verb string
		_, err := fmt.Fscanln(input, &verb, &j.lock, &j.setting, &j.address, &j.tasks, &j.key, &j.hot)
		if err == io.EOF {
			return
		}
		check(err)
		take, store := lockFor(j), bodyClient(j.address)
		fmt.Println("ready")

		var start, open, end int64
		_, err = fmt.Fscanln(input, &verb, &start, &open, &end)
		check(err)
		now := time.Now()
		at := func(micros int64) time.Time { return now.Add(time.UnixMicro(micros).Sub(now)) }
		fmt.Println(run(j, take, store, window{at(start), at(open), at(end)}))
	}
}

func run(j job, take lock, store *redis.Client, w window) string {
	tallies := make([]tally, j.tasks)
	var tasks sync.WaitGroup
	for task := range tallies {
		key, body := fmt.Sprint(j.key, ":", task), func() {}
		if j.hot {
			key, body = j.key, func() { increment(store, j.key+":count") }
		}
		tasks.Go(func() { tallies[task] = contend(take, key, body, w) })
	}
	time.Sleep(time.Until(w.open))
	cpu := cpuTime()
	time.Sleep(time.Until(w.close))
	cpu = cpuTime() - cpu
	tasks.Wait()

	var locks, bodies int
	var waits []byte
	for _, t := range tallies {
		locks += t.locks
		bodies += t.bodies
		for _, wait := range t.waits {
			waits = strconv.AppendInt(append(waits, ' '), wait.Microseconds(), 10)
		}
	}
	return fmt.Sprintf("done %d %d %d%s", locks, bodies, cpu.Microseconds(), waits)
}

func contend(take lock, key string, body func(), w window) (t tally) {
	// Not a deadline, which rueidislock would take for the lease's length.
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	defer time.AfterFunc(time.Until(w.close)+grace, cancel).Stop()

	time.Sleep(time.Until(w.start))
	for asked := time.Now(); asked.Before(w.close); asked = time.Now() {
		release := take(ctx, key)
		granted := time.Now()
		if release != nil {
			body()
			release()
			t.bodies++
		}
		if !granted.Before(w.close) {
			t.waits = append(t.waits, w.close.Sub(asked))
		} else if !granted.Before(w.open) {
			t.locks++
			t.waits = append(t.waits, granted.Sub(asked))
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
