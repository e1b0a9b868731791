-- Every operation on a lock, many to a call. docs/redis-format.md describes what is stored.
--
-- An operation is five arguments (verb, token, mode, a number, queue entry) and its keys (the
-- lock, its holders, and its queue or fencing counter). Each is safe to run twice, and one that
-- fails leaves the others alone. Numbers become text through string.format, which does not round.

local call, format, sub = redis.call, string.format, string.sub

local QUEUE_MS = 5000 -- a queue outlives its last visitor by this much
local SILENT_MS = 1500 -- a waiter that has not polled for this long loses its place
local FENCE_MS = 60000 -- a fencing counter outlives its last number by this much

local lock, holders, queue -- the keys of the operation in hand

local clock
local function now_us()
  if not clock then
    local time = call('TIME')
    clock = time[1] * 1000000 + time[2]
  end
  return clock
end

local function now_ms()
  return math.floor(now_us() / 1000)
end

local stamp
local function since()
  stamp = stamp or format('@%.0f', now_ms())
  return stamp
end

-- The lock's value, or false. A key of another type is someone else's lock.
local function read()
  local value = redis.pcall('GET', lock)
  if type(value) ~= 'table' then return value end
  if sub(value.err, 1, 9) == 'WRONGTYPE' then return '?' end
  error(value)
end

-- The mode of a lock that has a set of holders, or nil.
local function set_mode(value)
  return value and string.match(value, '^dl1%+(%w+)@')
end

local function owns(value, token, mode)
  if not value then return false end
  if mode == 'x' then return sub(value, 1, #token + 1) == token .. '@' end
  return set_mode(value) == mode and (tonumber(call('ZSCORE', holders, token)) or 0) > now_ms()
end

-- Makes the marker and the set expire with the last holder. Returns whether there is one.
local function follow_holders()
  local last = call('ZRANGE', holders, -1, -1, 'WITHSCORES')[2]
  if not last or tonumber(last) <= now_ms() then
    call('DEL', lock, holders)
    return false
  end
  last = format('%.0f', last)
  call('PEXPIREAT', holders, last)
  call('PEXPIREAT', lock, last)
  return true
end

local function extend(token, mode, ms)
  if mode == 'x' then
    call('PEXPIRE', lock, ms)
  else
    call('ZADD', holders, format('%.0f', now_ms() + ms), token)
    follow_holders()
  end
end

local function has_room(value, mode)
  if not value then return true end
  if set_mode(value) ~= mode then return false end
  call('ZREMRANGEBYSCORE', holders, '-inf', format('%.0f', now_ms()))
  return mode == 's' or call('ZCARD', holders) < tonumber(sub(mode, 2))
end

-- Adds a holder, and returns the lock's new value.
local function admit(value, token, mode, ms)
  if not value then
    value = (mode == 'x' and token or 'dl1+' .. mode) .. since()
    call('SET', lock, value, 'PX', ms)
    if mode == 'x' then return value end
    call('DEL', holders) -- whoever is still listed lost the lock with its marker
  end
  extend(token, mode, ms)
  return value
end

-- Removes a holder, and returns the lock's new value.
local function dismiss(value, token, mode)
  if mode == 'x' then
    call('DEL', lock)
    return false
  end
  call('ZREM', holders, token)
  return follow_holders() and value
end

local function leave_queue(token, entry)
  if entry ~= '' then call('ZREM', queue, entry, 'seen ' .. token) end
end

local function is_polling(token, number)
  local recently = now_ms() - SILENT_MS
  return number / 1000 > recently
    or -(tonumber(call('ZSCORE', queue, 'seen ' .. token)) or 0) > recently
end

local function reaches(how, channel, message)
  local receivers = redis.pcall(how == 'S' and 'SPUBLISH' or 'PUBLISH', channel, message)
  return type(receivers) == 'number' and receivers > 0
end

-- Hands the lock to waiters, in order, while there is room and until it is `me`'s turn.
-- Returns the lock's value, and whether nobody is left ahead of `me`.
local function serve(value, me)
  while not value or set_mode(value) do
    local head = call('ZRANGEBYSCORE', queue, 0, '+inf', 'WITHSCORES', 'LIMIT', 0, 1)
    if not head[1] then return value, true end
    local mode, claim, how, token, channel = string.match(head[1], '^(%w+) (%d+) (%u) (%S+) (.*)$')
    if me and token == me then return value, true end

    local number = tonumber(head[2])
    local alive = token and is_polling(token, number)
    local fits = alive and has_room(value, mode)
    -- A dead writer must not keep readers out, so one that blocks the way is asked for a sign.
    if alive and not fits and (set_mode(value) == mode or reaches(how, channel, '')) then break end

    leave_queue(token or '', head[1])
    if fits then
      -- Granted before it is told: a failure between the two must not leave a false message.
      value = admit(value, token, mode, claim)
      if not reaches(how, channel, format('%.0f %s', number, token)) then
        value = dismiss(value, token, mode)
      end
    end
  end
  return value, false
end

-- A holder's name, and the milliseconds until a place comes free by expiry.
local function next_to_expire(value)
  if set_mode(value) then
    local first = call('ZRANGEBYSCORE', holders, format('(%.0f', now_ms()), '+inf',
      'WITHSCORES', 'LIMIT', 0, 1)
    if first[1] then return first[1], first[2] - now_ms() end
  end
  return sub(value or '', 1, 512), call('PTTL', lock)
end

-- 1 if granted, else {holder, milliseconds to its expiry, number in the queue or 0}.
local function acquire(token, mode, ms, entry)
  if mode == 'x' and call('EXISTS', queue) == 0
    and call('SET', lock, token .. since(), 'NX', 'PX', ms) then
    return 1
  end
  local value = read()
  if owns(value, token, mode) then
    extend(token, mode, ms)
    -- An entry left behind would be served again, and cut the lease back to a claim.
    leave_queue(token, entry)
    return 1
  end
  if call('ZSCORE', queue, 'gone ' .. token) then return { '', -1, 0 } end

  local first
  value, first = serve(value, token)
  if first and has_room(value, mode) then
    admit(value, token, mode, ms)
    leave_queue(token, entry)
    return 1
  end

  local number = 0
  if entry ~= '' then
    number = now_us()
    if call('ZADD', queue, 'NX', format('%.0f', number), entry) == 0 then
      number = tonumber(call('ZSCORE', queue, entry))
      call('ZADD', queue, format('%.0f', -now_ms()), 'seen ' .. token)
    end
    call('PEXPIRE', queue, QUEUE_MS)
  end
  local holder, left = next_to_expire(value)
  return { holder, left, number }
end

-- Frees the lock after `keep` milliseconds. 1 if it was ours.
local function release(token, mode, keep, entry)
  leave_queue(token, entry)
  local value = read()
  local ours = owns(value, token, mode)
  if ours and keep ~= '0' then
    -- Under a changed name, which a renewal that is still on its way does not match.
    if mode == 'x' then
      call('PEXPIRE', lock, keep)
      call('SET', lock, token .. '~' .. sub(value, #token + 1), 'PX', keep)
    else
      call('ZREM', holders, token)
      extend(token .. '~', mode, keep)
    end
    return 1
  end
  if ours then value = dismiss(value, token, mode) end
  serve(value)
  return ours and 1 or 0
end

-- A release that may have overtaken its own acquire, which must then do nothing.
local function revoke(token, mode, keep, entry)
  local ours = release(token, mode, keep, entry)
  call('ZREMRANGEBYSCORE', queue, format('%.0f', QUEUE_MS - now_ms()), '(0')
  call('ZADD', queue, format('%.0f', -now_ms()), 'gone ' .. token)
  call('PEXPIRE', queue, QUEUE_MS)
  return ours
end

local function renew(token, mode, ms)
  if not owns(read(), token, mode) then return 0 end
  extend(token, mode, ms)
  return 1
end

-- The next fencing number, or 0. The clock is its floor, so the counter may expire or be lost.
local function fence(token, mode, least)
  if not owns(read(), token, mode) then return 0 end
  local counter = queue
  local number = math.max((tonumber(call('GET', counter)) or 0) + 1, now_us(), tonumber(least))
  local ahead = math.ceil((number - now_us()) / 1000)
  call('SET', counter, format('%.0f', number), 'PX', format('%.0f', FENCE_MS + ahead))
  return number
end

-- {holder, milliseconds left, milliseconds held or -1, waiters}, or 0 if the lock is free.
local function status()
  local value = read()
  if not value then return 0 end
  local granted = string.match(value, '^dl1.*@(%d+)$')
  return {
    (next_to_expire(value)),
    call('PTTL', lock),
    granted and math.max(now_ms() - granted, 0) or -1,
    call('ZCOUNT', queue, 0, '+inf'),
  }
end

local verbs = { a = acquire, r = release, R = revoke, n = renew, f = fence, s = status }

local replies, key = {}, 1
for arg = 1, #ARGV, 5 do
  local verb, mode = ARGV[arg], ARGV[arg + 2]
  lock, holders, queue = KEYS[key], KEYS[key + 1], KEYS[key + 2]
  -- A renewal names only keys that exist, so a cluster serves it even while its slot is moving.
  key = key + (verb ~= 'n' and 3 or mode == 'x' and 1 or 2)
  local ok, reply = pcall(verbs[verb], ARGV[arg + 1], mode, ARGV[arg + 3], ARGV[arg + 4])
  if not ok then
    reply = { err = type(reply) == 'table' and reply.err or tostring(reply) }
  end
  replies[#replies + 1] = reply
end
return replies
