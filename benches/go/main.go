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
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/redis/go-redis/v9"
	"golang.org/x/sys/unix"
)

// A waiter that missed its wake-up is cancelled this long after the window has closed.
const cancelAfter = 2 * time.Second

type job struct {
	lock, setting, address, key, mode string
	tasks                             int
	arrivals                          []arrival
}

type arrival struct {
	after time.Duration
	key   string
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
		_, err := fmt.Fscanln(input, &verb, &j.lock, &j.setting, &j.address, &j.tasks, &j.key, &j.mode)
		if err == io.EOF {
			return
		}
		check(err)
		if j.mode == "open-loop" {
			j.arrivals = readArrivals(input, j.key)
		}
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

func readArrivals(input *bufio.Reader, prefix string) (arrivals []arrival) {
	line, err := input.ReadString('\n')
	check(err)
	for words := strings.Fields(line)[1:]; len(words) > 0; words = words[2:] {
		after, err := time.ParseDuration(words[0] + "us")
		check(err)
		arrivals = append(arrivals, arrival{after, prefix + ":" + words[1]})
	}
	return arrivals
}

func run(j job, acquire lock, store *redis.Client, w window) string {
	var results []measurements
	var tasks sync.WaitGroup
	if j.mode == "open-loop" {
		results = make([]measurements, len(j.arrivals))
		tasks.Go(func() { runArrivals(j, acquire, store, w, results) })
	} else {
		results = make([]measurements, j.tasks)
		for task := range results {
			key, body := fmt.Sprint(j.key, ":", task), func() {}
			if j.mode == "one-key" {
				key, body = j.key, func() { increment(store, j.key+":count") }
			}
			tasks.Go(func() { results[task] = runTask(acquire, key, body, w) })
		}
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

// The context has no deadline, because rueidislock would use it as the length of the lease.
func (w window) context() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	time.AfterFunc(time.Until(w.close)+cancelAfter, cancel)
	return ctx
}

func runTask(acquire lock, key string, body func(), w window) (t measurements) {
	ctx := w.context()
	time.Sleep(time.Until(w.start))
	for requested := time.Now(); requested.Before(w.close); requested = time.Now() {
		t.call(ctx, acquire, key, body, w, requested)
	}
	return t
}

// runArrivals starts a goroutine at each arrival, and returns when all have ended.
func runArrivals(j job, acquire lock, store *redis.Client, w window, results []measurements) {
	ctx := w.context()
	places := make(chan struct{}, j.tasks)
	var requests sync.WaitGroup
	for i, a := range j.arrivals {
		planned := w.start.Add(a.after)
		sleepUntil(planned)
		places <- struct{}{}
		requests.Go(func() {
			results[i].call(ctx, acquire, a.key, func() { increment(store, a.key+":count") }, w, planned)
			<-places
		})
	}
	requests.Wait()
}

// call makes one request and counts it. Nothing begins once the window has closed, so that no body
// runs when the end of ctx releases a lock.
func (t *measurements) call(ctx context.Context, acquire lock, key string, body func(), w window, requested time.Time) {
	var release func()
	if time.Now().Before(w.close) {
		release = acquire(ctx, key)
	}
	if granted := time.Now(); granted.Before(w.close) {
		body()
		t.bodies++
		if !granted.Before(w.open) {
			t.locks++
			t.waits = append(t.waits, granted.Sub(requested))
		}
	} else {
		t.waits = append(t.waits, w.close.Sub(requested))
	}
	if release != nil {
		release()
	}
}

// sleepUntil sleeps in the kernel, because time.Sleep is up to 1 ms late in an idle process.
func sleepUntil(at time.Time) {
	for left := time.Until(at); left > 0; left = time.Until(at) {
		timeout := unix.NsecToTimeval(left.Nanoseconds())
		if _, err := unix.Select(0, nil, nil, nil, &timeout); err != unix.EINTR {
			check(err)
		}
	}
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
