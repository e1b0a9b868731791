-- Every operation on a lock, many to a call. docs/redis-format.md describes what is stored.
--
-- An operation is five arguments (verb, token, mode, a number, queue entry) and its keys (the
-- lock, its holders, and its queue, wish or fencing counter). Each but `evict` is safe to run twice,
-- and one that fails leaves the others alone. Numbers become text through string.format, which does
-- not round. The last argument is the caller's time, which is only shown. A lone operation may be
-- answered without the array.
--
-- On Kvrocks a key can expire between two commands of a script. So the lock's value is written
-- only by a SET that gives or keeps an expiry, and a lease counts as extended only if the write found
-- its key. A crash can also stop a script between two writes, so a release that keeps the lock
-- for min_hold stores the new entry before it removes the old one.

local call, format = redis.call, string.format

local QUEUE_MS = '5000' -- a queue outlives its last visitor by this much
local SILENT_MS = 1000 -- a waiter that blocks others loses its place if it is silent this long
local WISH_MS = '250' -- well above the longest pause of a waiter that spins
local FENCE_MS = 60000 -- a fencing counter outlives its last number by this much

local lock, holders, queue = KEYS[1], KEYS[2], KEYS[3] -- the keys of the operation in hand
local since = ARGV[#ARGV]
local popped -- the first waiter's entry, if it has been taken off the queue and not yet served

local function reaches(how, channel, message)
  local receivers = redis.pcall(how == 'S' and 'SPUBLISH' or 'PUBLISH', channel, message)
  return type(receivers) == 'number' and receivers > 0
end

-- Makes a key last for at least `ms`. A request that arrives late must not cut a min_hold short.
-- It always writes, so that a WAIT behind it has something to wait for. False if the key is gone.
local function prolong(key, ms)
  return call('PEXPIRE', key, format('%d', math.max(call('PTTL', key), tonumber(ms)))) == 1
end

-- A hot exclusive lock goes round in three steps: join the queue, confirm the hand-off, and hand
-- over. They are done here, since merely defining the functions below would take a fifth of the
-- server's time.
if #ARGV == 6 and ARGV[3] == 'x' then
  local verb, token, entry = ARGV[1], ARGV[2], ARGV[5]
  local joins = verb == 'A' and entry ~= ''
  local confirms = verb == 'a' and entry ~= ''
  local releases = verb == 'r' and entry == '' and ARGV[4] == '0'
  local value = (joins or confirms or releases) and redis.pcall('GET', lock)
  if type(value) == 'string' then
    local is_ours = value:find(token .. '@', 1, true) == 1
    if joins and not is_ours and value:byte(-1) == 43 and value:find('dl1:', 1, true) == 1 then
      call('RPUSH', queue, entry)
      call('PEXPIRE', queue, QUEUE_MS)
      return value
    elseif is_ours and confirms and prolong(lock, ARGV[4]) then
      call('LREM', queue, '0', entry) -- an entry left behind would be served again
      return 2
    elseif is_ours and releases then
      popped = call('LPOP', queue)
      if not popped then return call('DEL', lock) end
      local claim, how, heir, channel = popped:match('^x (%d+) (%u) (%S+) (.*)$')
      if heir then
        call('SET', lock, heir .. '@' .. since .. '+', 'PX', claim)
        if reaches(how, channel, heir) then return 1 end
        popped, ARGV[2] = nil, heir -- it is dead, so the release goes on in its name
      end
    end
  end
end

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

-- The lock's value, or false. A key of another type is someone else's lock.
local function read()
  local value = redis.pcall('GET', lock)
  if type(value) ~= 'table' then return value end
  if value.err:find('WRONGTYPE', 1, true) then return '?' end
  error(value)
end

-- The mode of a lock that has a set of holders, or nil.
local function set_mode(value)
  return value and value:match('^dl1%+(%w+)@')
end

local function is_listed(token)
  return (tonumber(call('ZSCORE', holders, token)) or 0) > now_ms()
end

local function owns(value, token, mode)
  if not value then return false end
  if mode == 'x' then return value:byte(#token + 1) == 64 and value:find(token, 1, true) == 1 end
  return set_mode(value) == mode and is_listed(token)
end

-- A renewal or a release calls this before ZADD, because a full server refuses a script only if its
-- first write is one that could take memory.
local function remove_expired_holders()
  call('ZREMRANGEBYSCORE', holders, '-inf', format('%d', now_ms()))
end

-- Makes the marker and the set expire with the last holder. False if there is none, or if either
-- key has expired meanwhile.
local function follow_holders()
  local last = tonumber(call('ZRANGE', holders, '-1', '-1', 'WITHSCORES')[2])
  if not last or last <= now_ms() then
    call('DEL', lock, holders)
    return false
  end
  last = format('%d', last)
  return call('PEXPIREAT', holders, last) == 1 and call('PEXPIREAT', lock, last) == 1
end

-- Makes a holder's lease last for at least `ms`. False if the lock has expired meanwhile.
local function extend(token, mode, ms)
  if mode == 'x' then return prolong(lock, ms) end
  call('ZADD', holders, 'GT', format('%d', now_ms() + ms), token)
  return follow_holders()
end

-- Extends the lease of `token`, if it has one. Returns whether it did, and else the lock's value.
local function extend_if_ours(token, mode, ms)
  local value = read()
  if not owns(value, token, mode) then return false, value end
  if extend(token, mode, ms) then return true end
  return false, read()
end

local function has_room(value, mode)
  if not value then return true end
  if set_mode(value) ~= mode then return false end
  remove_expired_holders()
  return mode == 's' or call('ZCARD', holders) < tonumber(mode:sub(2))
end

-- Adds a holder, and returns the lock's new value. `mark` is '+' if others may be waiting.
local function admit(value, token, mode, ms, mark)
  if mode == 'x' then
    value = token .. '@' .. since .. mark
    call('SET', lock, value, 'PX', ms)
    return value
  end
  if value and extend(token, mode, ms) then return value end
  value = 'dl1+' .. mode .. '@' .. since
  call('SET', lock, value, 'PX', ms)
  call('DEL', holders) -- whoever is still listed lost the lock with its marker
  extend(token, mode, ms) -- it fails only if `ms` has passed, and then the holder's own lease is over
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

-- The first entry may carry the time at which it was found blocking others; see `blocks`.
local function is_stamped(entry)
  local head = call('LINDEX', queue, '0')
  return head and head:match('^!%d+ (.*)$') == entry
end

-- Replaces the first entry, unless the queue has expired meanwhile.
local function set_head(entry)
  local reply = redis.pcall('LSET', queue, '0', entry)
  if type(reply) == 'table' and reply.err and not reply.err:find('no such key', 1, true) then
    error(reply)
  end
end

local function leave_queue(entry)
  if entry == '' or call('LREM', queue, '0', entry) > 0 then return end
  if is_stamped(entry) then call('LPOP', queue) end
end

-- Whether the first waiter, who has no room, keeps its place. A dead writer must not keep readers
-- out, nor a frozen one for long: it is stamped, and its next poll takes the stamp off.
local function blocks(head, stamp, how, channel)
  if not reaches(how, channel, '') then return false end
  if stamp ~= '' then return now_ms() - stamp < SILENT_MS end
  set_head(format('!%d ', now_ms()) .. head)
  return true
end

-- Hands the lock to waiters, in order, while there is room and until it is the turn of `me`.
-- Returns the lock's value, and whether nobody is left ahead of `me`.
local function serve(value, me)
  while not value or set_mode(value) do
    local peeks = value or me
    local head
    if peeks then head = call('LINDEX', queue, '0') else head = popped or call('LPOP', queue) end
    popped = nil
    if not head then return value, true end
    local stamp, entry = '', head
    if head:byte() == 33 then stamp, entry = head:match('^!(%d+) (.*)$') end
    local mode, claim, how, token, channel = entry:match('^(%w+) (%d+) (%u) (%S+) (.*)$')
    if me and token == me then
      if stamp ~= '' then set_head(entry) end
      return value, true
    end

    local fits = token and has_room(value, mode)
    if token and not fits and (set_mode(value) == mode or blocks(head, stamp, how, channel)) then
      break
    end
    if peeks then call('LPOP', queue) end
    if fits and not owns(value, token, mode) then
      -- Granted before it is told: a failure between the two must not leave a false message.
      value = admit(value, token, mode, claim, '+')
      if not reaches(how, channel, token) then value = dismiss(value, token, mode) end
    end
  end
  return value, false
end

-- A holder's name, and the milliseconds until a place comes free by expiry.
local function next_to_expire(value)
  if set_mode(value) then
    local first = call('ZRANGEBYSCORE', holders, format('(%d', now_ms()), '+inf',
      'WITHSCORES', 'LIMIT', '0', '1')
    if first[1] then return first[1], first[2] - now_ms() end
  end
  return (value or ''):sub(1, 512), call('PTTL', lock)
end

-- 1 if granted, 2 if granted with others waiting, else {holder, milliseconds to its expiry or -1}.
-- A refused caller with an `entry` is in the queue. With `is_new`, it cannot have been there yet.
local function acquire(token, mode, ms, entry, is_new)
  local is_ours, value = extend_if_ours(token, mode, ms)
  if is_ours then
    -- An entry left behind would be served again.
    leave_queue(entry)
    return 2
  end

  local first
  value, first = serve(value, token)
  if first and has_room(value, mode) then
    admit(value, token, mode, ms, '') -- the first write, which a server with no memory left refuses
    if not is_new then leave_queue(entry) end
    if mode ~= 'x' or call('EXISTS', queue) == 0 then return 1 end
    admit(value, token, mode, ms, '+')
    return 2
  end

  if entry ~= '' then
    if is_new then
      call('RPUSH', queue, entry)
    elseif not call('LPOS', queue, entry) then
      if is_stamped(entry) then set_head(entry) else call('RPUSH', queue, entry) end
    end
    call('PEXPIRE', queue, QUEUE_MS)
    if value:sub(1, 4) == 'dl1:' then
      if value:byte(-1) ~= 43 then
        -- So that its holder's release looks at the queue.
        call('SET', lock, value .. '+', 'XX', 'KEEPTTL')
      elseif is_new then
        return { value, -1 } -- a key in demand changes hands long before it expires
      end
    end
  end
  return { next_to_expire(value) }
end

-- On a quorum a permit is a numbered seat, since counting on each server would admit too many.
local function seat_of(token)
  return tonumber(token:match('^dl1:%x+:%d*(%d%d%d%d):'))
end

-- The seat of `token` if that is free, else the next one that is.
local function free_seat(value, token, mode)
  local seat, taken = seat_of(token), {}
  for _, holder in ipairs(value and call('ZRANGE', holders, '0', '-1') or {}) do
    taken[seat_of(holder) or -1] = true
  end
  while taken[seat] do seat = (seat + 1) % mode:sub(2) end
  return seat
end

-- An acquire on one server of a quorum. Queues there could disagree, so a caller who `waits` for
-- holders of another mode only leaves its mode as a wish, which keeps more of them from coming.
-- Answers like `acquire`, with a free seat as a third field where only the seat was wrong.
local function vote(token, mode, ms, waits)
  local is_ours, value = extend_if_ours(token, mode, ms)
  if is_ours then return 1 end
  local wish = queue
  local wished = (waits ~= '' or value) and call('GET', wish)
  local seat
  if not wished or wished == mode then
    if has_room(value, mode) then
      seat = mode:sub(1, 1) == 'p' and free_seat(value, token, mode)
      if not seat or seat == seat_of(token) then
        admit(value, token, mode, ms, '')
        if wished then call('DEL', wish) end
        return 1
      end
    elseif waits ~= '' and (set_mode(value) or 'x') ~= mode then
      call('SET', wish, mode, 'PX', WISH_MS)
    end
  end
  local holder, left = next_to_expire(value)
  return { holder, left, seat }
end

-- Frees the lock after `keep` milliseconds. 1 if it was ours.
local function release(token, mode, keep, entry)
  leave_queue(entry)
  local value = read()
  if not owns(value, token, mode) then
    serve(value)
    return 0
  end
  if keep ~= '0' then
    -- Under a changed name, which a renewal that is still on its way does not match.
    if mode == 'x' then
      call('PEXPIRE', lock, keep)
      call('SET', lock, token .. '~' .. value:sub(#token + 1), 'PX', keep)
    else
      remove_expired_holders()
      dismiss(admit(value, token .. '~', mode, keep), token, mode)
    end
    -- The first waiter expects a hand-off, and must learn of the new expiry instead.
    local how, waiter, channel = (call('LINDEX', queue, '0') or ''):match(' (%u) (%S+) (.*)$')
    if how then reaches(how, channel, '?' .. waiter) end
  elseif mode ~= 'x' then
    serve(dismiss(value, token, mode))
  elseif not serve(false) then -- a successor writes over the key
    call('DEL', lock)
  end
  return 1
end

local function renew(token, mode, ms)
  if not owns(read(), token, mode) then return 0 end
  remove_expired_holders()
  return extend(token, mode, ms) and 1 or 0
end

-- A cluster renews a reader or a permit in two steps of one key each, which it serves even while
-- their slot is moving. This is the first.
local function renew_holder(token, _, ms)
  if not is_listed(token) then return 0 end
  remove_expired_holders()
  call('ZADD', holders, 'GT', format('%d', now_ms() + ms), token)
  return prolong(holders, ms) and 1 or 0
end

local function renew_marker(_, mode, ms)
  return set_mode(read()) == mode and prolong(lock, ms) and 1 or 0
end

-- The next fencing number, or 0. The clock is its floor, so the counter may expire or be lost.
local function fence(token, mode, least)
  if not owns(read(), token, mode) then return 0 end
  local counter = queue
  local number = math.max((tonumber(call('GET', counter)) or 0) + 1, now_us(), tonumber(least))
  local ahead = math.ceil((number - now_us()) / 1000)
  call('SET', counter, format('%d', number), 'PX', format('%d', FENCE_MS + ahead))
  return number
end

-- {holder, milliseconds left, milliseconds held or -1, waiters}, or 0 if the lock is free.
-- The caller's own waiters are left out: it cannot tell which of them have reached the queue.
local function status(token)
  local value = read()
  local left = call('PTTL', lock)
  if not value or left == -2 then return 0 end
  local own, others = token:match('^dl1:%x+:'), 0
  for _, entry in ipairs(call('LRANGE', queue, '0', '-1')) do
    if not entry:find(own, 1, true) then others = others + 1 end
  end
  local granted = value:match('^dl1.*@(%d+)%+?$')
  return {
    (next_to_expire(value)),
    left,
    granted and math.max(now_ms() - granted, 0) or -1,
    others,
  }
end

-- Frees the lock whoever holds it, and answers as `status` would have.
local function evict(token)
  local before = status(token)
  call('DEL', lock, holders)
  serve(false)
  return before
end

local verbs = {
  a = acquire, A = acquire, v = vote, r = release, n = renew, f = fence, s = status, e = evict,
  h = renew_holder, m = renew_marker,
}
local key_counts = { n = 2, h = 1, m = 1 } -- every other verb has three

local replies, key = {}, 1
for arg = 1, #ARGV - 1, 5 do
  local verb = ARGV[arg]
  lock, holders, queue = KEYS[key], KEYS[key + 1], KEYS[key + 2]
  if verb == 'h' then holders = KEYS[key] end
  key = key + (key_counts[verb] or 3)
  local ok, reply =
    pcall(verbs[verb], ARGV[arg + 1], ARGV[arg + 2], ARGV[arg + 3], ARGV[arg + 4], verb == 'A')
  if not ok then
    reply = { err = type(reply) == 'table' and reply.err or tostring(reply) }
  end
  replies[#replies + 1] = reply
end
return replies
