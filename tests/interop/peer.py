"""A Python service with one redis-py lock. The protocol is described in peer.rs."""

import sys
import time

import redis
from redis.lock import Lock


def count(lock: Lock, times: int, path: str) -> None:
    for _ in range(times):
        with lock, open(path, "r+") as file:
            seen = int(file.read())
            time.sleep(0.001)
            file.seek(0)
            file.write(str(seen + 1))


def execute(lock: Lock, verb: str, arguments: list[str]) -> bool:
    if verb in ("lock", "try"):
        return bool(lock.acquire(blocking=verb == "lock"))
    if verb == "owned":
        return bool(lock.owned())
    if verb == "unlock":
        lock.release()
    elif verb == "count":
        count(lock, int(arguments[0]), arguments[1])
    else:
        raise ValueError(verb)
    return True


def main() -> None:
    url, name, ttl_ms = sys.argv[1:]
    lock = redis.Redis.from_url(url).lock(name, timeout=int(ttl_ms) / 1000, sleep=0.002)
    for line in sys.stdin:
        serial, verb, *arguments = line.rstrip("\n").split(" ", 3)
        print(serial, str(execute(lock, verb, arguments)).lower(), flush=True)


if __name__ == "__main__":
    main()
