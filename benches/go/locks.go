package main

import (
	"context"
	"strconv"
	"time"

	"github.com/go-redsync/redsync/v4"
	"github.com/go-redsync/redsync/v4/redis/goredis/v9"
	"github.com/redis/go-redis/v9"
	"github.com/redis/rueidis"
	"github.com/redis/rueidis/rueidislock"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
)

// A lock waits for key and returns the function that releases it, or nil if ctx ends first.
type lock func(ctx context.Context, key string) (release func())

// Clients are reused between jobs, so that no measurement includes connecting.
var (
	locks   = map[[3]string]lock{}
	clients = map[string]*redis.Client{}
)

func lockFor(j job) lock {
	id := [3]string{j.lock, j.setting, j.address}
	if locks[id] == nil {
		switch j.lock {
		case "redsync":
			locks[id] = newRedsync(j)
		case "etcd":
			locks[id] = newEtcdMutex(j)
		default:
			locks[id] = newRueidislock(j)
		}
	}
	return locks[id]
}

func bodyClient(address string) *redis.Client {
	if clients[address] == nil {
		clients[address] = redis.NewClient(&redis.Options{Addr: address})
	}
	return clients[address]
}

func newRedsync(j job) lock {
	client := &redis.Options{Addr: j.address}
	var options []redsync.Option
	if j.setting != "default" {
		delay, err := time.ParseDuration(j.setting + "ms")
		check(err)
		options = append(options, redsync.WithRetryDelay(delay))
		// The pool is so large that no task of any workload waits for a connection.
		client.PoolSize = 256
	}
	mutexes := redsync.New(goredis.NewPool(redis.NewClient(client)))
	return func(ctx context.Context, key string) func() {
		mutex := mutexes.NewMutex(key, options...)
		for mutex.Lock() != nil {
			if ctx.Err() != nil {
				return nil
			}
		}
		return func() {
			_, err := mutex.Unlock()
			check(err)
		}
	}
}

func newRueidislock(j job) lock {
	option := rueidislock.LockerOption{ClientOption: rueidis.ClientOption{InitAddress: []string{j.address}}}
	// A ping could time out while the worker is frozen between measurements.
	option.ClientOption.Dialer.KeepAlive = -1
	if j.setting != "default" {
		majority, err := strconv.Atoi(j.setting)
		check(err)
		option.KeyMajority = int32(majority)
		option.NoLoopTracking = true
		option.FallbackSETPX = true
		// On a busy machine the default of 20 ms abandons requests that would succeed.
		option.TryNextAfter = time.Second
	}
	locker, err := rueidislock.NewLocker(option)
	check(err)
	return func(ctx context.Context, key string) func() {
		_, release, err := locker.WithContext(ctx, key)
		if ctx.Err() == nil {
			check(err)
		}
		return release
	}
}

// All tasks share one session, so that no lock pays for a lease of its own.
func newEtcdMutex(j job) lock {
	client, err := clientv3.New(clientv3.Config{Endpoints: []string{j.address}})
	check(err)
	// The session must outlast the time for which the worker is frozen between measurements.
	session, err := concurrency.NewSession(client, concurrency.WithTTL(3600))
	check(err)
	return func(_ context.Context, key string) func() {
		mutex := concurrency.NewMutex(session, key)
		check(mutex.Lock(context.Background()))
		return func() { check(mutex.Unlock(context.Background())) }
	}
}
