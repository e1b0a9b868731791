-- Runs operations on locks, one or many in a call. docs/redis-format.md describes what is stored.
--
-- Each operation has five arguments: a verb, the owner token, the mode ('x' for exclusive, 's' for
-- shared, 'p' and a number for permits, or 'i' and that number under Redlock), a number, and the
-- caller's queue entry or ''. Its keys are listed at `select_keys`. The very last argument is the
-- caller's time, which is only displayed.
-- The reply is an array with a value or an error for each operation. A fast path may reply without
-- the array.
--
-- These hold for every operation:
-- * The server runs one script at a time, so a check and the write that depends on it cannot be
--   separated by another client.
-- * A holder is added only after `has_room`, or in place of a holder that is releasing.
-- * A lease is extended or removed only for its own token, except by `force_release`. The marker of
--   readers or permits belongs to no one holder, so `renew_marker` checks only its mode.
-- * Every operation except `force_release` is safe to run twice, because a client repeats a request
--   whose reply it did not get.
-- * Times become text through string.format, because Lua's own conversion would round them.
--
-- Kvrocks is weaker than Redis in two ways. A key can expire between two commands of a script. So
-- the lock's value is written only by a SET that gives or keeps an expiry, and a lease counts as
-- extended only if the write found its key. A crash can also stop a script between two writes. So a
-- release that keeps the lock for min_hold adds the new entry before it removes the old one.

local call, format = redis.call, string.format

local QUEUE_MS = '5000' -- A queue lasts about this long after a waiter's next poll is due.
local SILENT_MS = 1000 -- A head waiter that keeps others out must poll this often to keep its place.
local FRONT = 64 -- This many waiters make up the front of a queue.
local POLL_MS = 500 -- Those poll this often. Each further FRONT entries add as much to the pause.
local INTENT_MS = '250' -- An intent lasts this long, which is well above a waiter's longest pause.
local FENCE_MS = 60000 -- A fencing counter expires this long after the time that its number encodes.

-- The keys of the current operation. The fast paths below use the first three as they are set here.
local lock, holders, queue = KEYS[1], KEYS[2], KEYS[3]
local intent, fence_counter, indexes
local caller_time = ARGV[#ARGV]
-- The head of the queue, if a fast path has removed it and left it for `grant_to_waiters`.
local popped_entry

-- Publishes a message, and returns whether anyone received it. `publish_kind` is 'S' for a sharded
-- channel and 'P' for a plain one.
local function notify(publish_kind, channel, message)
  local receivers = redis.pcall(publish_kind == 'S' and 'SPUBLISH' or 'PUBLISH', channel, message)
  return type(receivers) == 'number' and receivers > 0
end

-- Makes the waiter at `index` in the queue try again, if there is one.
local function wake_waiter(index)
  local publish_kind, waiter, channel =
    (call('LINDEX', queue, index) or ''):match(' (%u) (%S+) (.*)$')
  if publish_kind then notify(publish_kind, channel, '?' .. waiter) end
end

-- Removes and returns the first entry. The waiter that has thereby moved to the front must learn that.
local function pop_head()
  local head = call('LPOP', queue)
  if head then wake_waiter(FRONT - 1) end
  return head
end

-- Makes a key last for at least `ms`, and returns false if the key is gone. It never shortens the
-- expiry, because a request that arrives late must not cut a min_hold short. It writes even when
-- nothing changes, so that a WAIT that follows has a write to wait for.
local function extend_key(key, ms)
  return call('PEXPIRE', key, format('%d', math.max(call('PTTL', key), tonumber(ms)))) == 1
end

-- Makes the queue outlast the pause of a waiter that has this many entries ahead of it.
local function extend_queue(ahead)
  extend_key(queue, QUEUE_MS + POLL_MS * math.floor(ahead / FRONT))
end

-- Fast paths for the three steps that a contended exclusive lock repeats: a waiter joins the queue,
-- the holder hands the lock off, and the waiter confirms the hand-off. Each does what `acquire` or
-- `release` would do. They come first because Lua defines the functions below anew in every call.
-- They gain 16% in the benchmark's workload of eight processes.
if #ARGV == 6 and ARGV[3] == 'x' then
  local verb, token, entry = ARGV[1], ARGV[2], ARGV[5]
  local joins = verb == 'enqueue' and entry ~= ''
  local confirms = verb == 'acquire' and entry ~= ''
  local releases = verb == 'release' and entry == '' and ARGV[4] == '0'
  local value = (joins or confirms or releases) and redis.pcall('GET', lock)
  if type(value) == 'string' then
    local is_ours = value:find(token .. '@', 1, true) == 1
    if joins and not is_ours and value:sub(-1) == '+' and value:find('dl1:', 1, true) == 1 then
      local ahead = call('RPUSH', queue, entry) - 1
      extend_queue(ahead)
      return ahead < FRONT and value or { { value, -1, ahead } }
    elseif is_ours and confirms and extend_key(lock, ARGV[4]) then
      return 2 + call('EXISTS', queue)
    elseif is_ours and releases then
      popped_entry = pop_head()
      if not popped_entry then return call('DEL', lock) end
      local handoff_ms, publish_kind, waiter, channel =
        popped_entry:match('^x (%d+) (%u) (%S+) (.*)$')
      if waiter then
        call('SET', lock, waiter .. '@' .. caller_time .. '+', 'PX', handoff_ms)
        if notify(publish_kind, channel, waiter) then return 1 end
        -- That waiter is dead but now holds the lock, so `release` runs under its token.
        popped_entry, ARGV[2] = nil, waiter
      end
    end
  end
end

-- The server's time, read once for each call.
local server_time
local function now_us()
  if not server_time then
    local time = call('TIME')
    server_time = time[1] * 1000000 + time[2]
  end
  return server_time
end

local function now_ms()
  return math.floor(now_us() / 1000)
end

---- Holders ----
-- An exclusive holder's token is the lock's value. Readers and permit holders are listed in the
-- sorted set `holders` with their expiry, and the lock's value is then a marker with their mode.

-- The lock's value, or false if it is free. A key of another type counts as someone else's lock.
local function read_lock()
  local value = redis.pcall('GET', lock)
  if type(value) ~= 'table' then return value end
  if value.err:find('WRONGTYPE', 1, true) then return '?' end
  error(value)
end

-- The mode in the lock's value if that is a marker, and otherwise nil or false.
local function marker_mode(value)
  return value and value:match('^dl1%+(%w+)@')
end

local function is_in_holders(token)
  return (tonumber(call('ZSCORE', holders, token)) or 0) > now_ms()
end

local function is_holder(value, token, mode)
  if not value then return false end
  if mode == 'x' then return value:find(token .. '@', 1, true) == 1 end
  return marker_mode(value) == mode and is_in_holders(token)
end

-- A renewal and a release call this before their ZADD. A server that is out of memory refuses a
-- script only if its first write is one that could use more, and this one cannot.
local function remove_expired_holders()
  call('ZREMRANGEBYSCORE', holders, '-inf', format('%d', now_ms()))
end

-- Makes the marker and the set expire with their last holder. Returns false if no holder is left,
-- or if either key has expired meanwhile.
local function expire_with_last_holder()
  local last = tonumber(call('ZRANGE', holders, '-1', '-1', 'WITHSCORES')[2])
  if not last or last <= now_ms() then
    call('DEL', lock, holders)
    return false
  end
  last = format('%d', last)
  return call('PEXPIREAT', holders, last) == 1 and call('PEXPIREAT', lock, last) == 1
end

-- Makes a holder's lease last for at least `ms`. Returns false if the lock has expired meanwhile.
local function extend_lease(token, mode, ms)
  if mode == 'x' then return extend_key(lock, ms) end
  call('ZADD', holders, 'GT', format('%d', now_ms() + ms), token)
  return expire_with_last_holder()
end

-- Extends the lease of `token` and returns true, or else returns false and the lock's value.
local function extend_if_holder(token, mode, ms)
  local value = read_lock()
  if not is_holder(value, token, mode) then return false, value end
  if extend_lease(token, mode, ms) then return true end
  return false, read_lock()
end

-- Whether one more holder in `mode` may be added: the lock is free, or it has readers and this is
-- a reader, or it has fewer permit holders than the same number of permits.
local function has_room(value, mode)
  if not value then return true end
  if marker_mode(value) ~= mode then return false end
  remove_expired_holders()
  return mode == 's' or call('ZCARD', holders) < tonumber(mode:sub(2))
end

-- Adds a holder, and returns the lock's new value. `waiters_flag` is '+' if others may be in the
-- queue, which tells an exclusive holder's release to look there, and otherwise ''.
local function add_holder(value, token, mode, ms, waiters_flag)
  if mode == 'x' then
    value = token .. '@' .. caller_time .. waiters_flag
    call('SET', lock, value, 'PX', ms)
    return value
  end
  if value and extend_lease(token, mode, ms) then return value end
  value = 'dl1+' .. mode .. '@' .. caller_time
  call('SET', lock, value, 'PX', ms)
  call('DEL', holders) -- Anyone who is still listed lost the lock when the old marker went.
  extend_lease(token, mode, ms) -- This fails only if `ms` has passed, and then the lease is over.
  return value
end

-- Removes a holder, and returns the lock's new value, or false if the lock is now free.
local function remove_holder(value, token, mode)
  if mode == 'x' then
    call('DEL', lock)
    return false
  end
  call('ZREM', holders, token)
  return expire_with_last_holder() and value
end

-- Returns one holder's token or the lock's value, and the milliseconds until that holder expires.
local function next_to_expire(value)
  if marker_mode(value) then
    local first = call('ZRANGEBYSCORE', holders, format('(%d', now_ms()), '+inf',
      'WITHSCORES', 'LIMIT', '0', '1')
    if first[1] then return first[1], first[2] - now_ms() end
  end
  return (value or ''):sub(1, 512), call('PTTL', lock)
end

---- The queue ----
-- An entry is "<mode> <hand-off lease in ms> <publish kind> <token> <channel>". The head may have
-- a timestamp "!<ms> " in front, which `head_is_alive` explains.

local function is_head_with_timestamp(entry)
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

-- The search stops at the first match, so that a waiter at the front does not pay for a long queue.
-- An `enqueue` that arrives late can add a second copy. Its caller then sends the entry with its
-- release, and repeats that release.
local function leave_queue(entry)
  if entry == '' then return end
  if is_head_with_timestamp(entry) then
    pop_head()
  elseif call('LREM', queue, '1', entry) > 0 then
    wake_waiter(FRONT - 1)
  end
end

-- A head waiter that does not fit, such as a writer behind readers, keeps later waiters out who
-- would fit. This tells whether it may go on doing so. A dead process no longer listens on its
-- channel. A frozen one still listens, so its entry gets a timestamp that its next poll removes.
local function head_is_alive(head, timestamp, publish_kind, channel)
  if not notify(publish_kind, channel, '') then return false end
  if timestamp ~= '' then return now_ms() - timestamp < SILENT_MS end
  set_head(format('!%d ', now_ms()) .. head)
  return true
end

-- Hands the lock off to waiters in order, for as long as there is room. If `caller` is a token, it
-- stops at that token's entry. Returns the lock's value, and whether no waiter is ahead of `caller`.
local function grant_to_waiters(value, caller)
  while not value or marker_mode(value) do
    -- With a free lock and no caller, the head leaves the queue whatever it is, so pop it at once.
    local must_peek = value or caller
    local head
    if must_peek then
      head = call('LINDEX', queue, '0')
    else
      head = popped_entry or pop_head()
    end
    popped_entry = nil
    if not head then return value, true end
    local timestamp, entry = '', head
    if head:sub(1, 1) == '!' then timestamp, entry = head:match('^!(%d+) (.*)$') end
    -- These are all nil for an entry that cannot be read, which is then dropped.
    local mode, handoff_ms, publish_kind, token, channel =
      entry:match('^(%w+) (%d+) (%u) (%S+) (.*)$')
    if caller and token == caller then
      if timestamp ~= '' then set_head(entry) end
      return value, true
    end

    local fits = token and has_room(value, mode)
    if token and not fits then
      -- If all permits are taken, nobody behind the head fits either, so it keeps nobody out.
      if marker_mode(value) == mode then break end
      if head_is_alive(head, timestamp, publish_kind, channel) then break end
    end
    if must_peek then pop_head() end
    if fits and not is_holder(value, token, mode) then
      -- The grant comes first, so that an error between the two steps leaves no false message.
      value = add_holder(value, token, mode, handoff_ms, '+')
      if not notify(publish_kind, channel, token) then value = remove_holder(value, token, mode) end
    end
  end
  return value, false
end

---- The indexes of permits ----
-- Under Redlock each permit has an index, which is the last four digits of the token's serial.
-- Counting holders on each server would admit too many, since their majorities can differ.
--
-- The sorted set `indexes` saves reading all the holders to find a free index. A taken index has its
-- holder's expiry as its score, and a free one has a lower score or none. The marker is a member
-- too, with the lowest score, which shows that the set is about the present holders. An index is
-- entered after its holder is added, and freed before that is removed. So each taken index in the set
-- has a holder. A holder may be missing from it, because older clients do not write it.

local FREE = '1'

local function permit_index(token)
  return tonumber(token:match('^dl1:%x+:%d*(%d%d%d%d):'))
end

-- Follows each operation of a caller with an index.
local function update_indexes(token, mode)
  local value = read_lock()
  if marker_mode(value) ~= mode then return call('DEL', indexes) end
  local expiry = call('ZSCORE', holders, token) or call('ZSCORE', holders, token .. '~')
  if expiry then
    if not call('ZSCORE', indexes, value) then
      call('DEL', indexes)
      call('ZADD', indexes, '0', value)
    end
    call('ZADD', indexes, expiry, permit_index(token))
  end
  call('PEXPIRE', indexes, format('%d', call('PTTL', lock)))
end

-- Whether `indexes` has as many taken indexes as there are holders, and so has all of theirs.
local function has_all_indexes(value, holder_count)
  if holder_count == 0 then return false end
  local expiry = call('ZRANGE', indexes, -holder_count, -holder_count, 'WITHSCORES')[2]
  return (tonumber(expiry) or 0) > now_ms() and call('ZSCORE', indexes, value)
end

-- The permit index of `token` if no holder has it, and otherwise one that is free. The lock must have
-- room, and no expired holders.
local function free_permit_index(value, token, mode)
  local index, permits = permit_index(token), tonumber(mode:sub(2))
  if not value then return index end
  local holder_count = call('ZCARD', holders)
  if not has_all_indexes(value, holder_count) then
    local taken = {}
    for _, holder in ipairs(call('ZRANGE', holders, '0', '-1')) do
      taken[permit_index(holder) or -1] = true
    end
    while taken[index] do index = (index + 1) % permits end
    return index
  end
  if (tonumber(call('ZSCORE', indexes, index)) or 0) <= now_ms() then return index end
  -- The first caller to find its index taken enters all the free ones. They sort after the marker.
  if call('ZCARD', indexes) <= permits then
    for free = 0, permits - 1 do call('ZADD', indexes, 'NX', FREE, free) end
  end
  local rank = 1 + index % (permits - holder_count)
  local free = tonumber(call('ZRANGE', indexes, rank, rank)[1])
  return free ~= index and free or (index + 1) % permits
end

---- The operations ----

-- Grants the lock for `ms`. A grant returns 1 if `release.lua` may free it, 3 if others are waiting,
-- and otherwise 2. A refusal puts a caller with an `entry` in the queue, and returns {holder,
-- milliseconds until that expires or -1, entries ahead of the caller's}. `is_new_entry` says that the
-- entry cannot be there yet.
local function acquire(token, mode, ms, entry, is_new_entry)
  -- The caller already holds the lock after a hand-off, or if its last reply was lost.
  local is_ours, value = extend_if_holder(token, mode, ms)
  if is_ours then return 2 + call('EXISTS', queue) end

  local is_first
  value, is_first = grant_to_waiters(value, token)
  if is_first and has_room(value, mode) then
    -- This comes before the other writes, so that a server that is out of memory refuses it.
    add_holder(value, token, mode, ms, '')
    if not is_new_entry then leave_queue(entry) end
    if mode ~= 'x' or call('EXISTS', queue) == 0 then return 1 end
    add_holder(value, token, mode, ms, '+')
    return 3
  end

  local ahead
  if entry ~= '' then
    ahead = not is_new_entry and call('LPOS', queue, entry)
    if not ahead and not is_new_entry and is_head_with_timestamp(entry) then
      set_head(entry)
    elseif not ahead then
      ahead = call('RPUSH', queue, entry) - 1
    end
    extend_queue(ahead or 0)
    if value:sub(1, 4) == 'dl1:' then
      if value:sub(-1) ~= '+' then
        -- The flag makes the holder's release look at the queue.
        call('SET', lock, value .. '+', 'XX', 'KEEPTTL')
      elseif is_new_entry then
        -- A contended lock is handed off long before it expires, so its expiry is not read.
        return { value, -1, ahead }
      end
    end
  end
  local holder, ms_left = next_to_expire(value)
  return { holder, ms_left, ahead }
end

-- An acquire by a caller that has not been in the queue before.
local function enqueue(token, mode, ms, entry)
  return acquire(token, mode, ms, entry, true)
end

-- An acquire on one server of a Redlock. It uses no queue, since the servers' queues could disagree.
-- A caller that will wait for holders of another mode stores its own mode as the lock's intent, and
-- no other mode is admitted while that lasts. It replies like `acquire`. If only the caller's permit
-- index was taken, a third field gives a free one.
-- `if_busy` is 'waits', or 'yields' for a caller that stores no intent. With '', the caller has only
-- this try, and gets a free lock in spite of an intent.
local function vote(token, mode, ms, if_busy)
  local is_ours, value = extend_if_holder(token, mode, ms)
  if is_ours then return 1 end
  local intended_mode = (if_busy ~= '' or value) and call('GET', intent)
  local free_index
  if not intended_mode or intended_mode == mode then
    if has_room(value, mode) then
      free_index = mode:sub(1, 1) == 'p' and free_permit_index(value, token, mode)
      if not free_index or free_index == permit_index(token) then
        add_holder(value, token, mode, ms, '')
        if intended_mode then call('DEL', intent) end
        return 1
      end
    elseif if_busy == 'waits' and (marker_mode(value) or 'x') ~= mode then
      call('SET', intent, mode, 'PX', INTENT_MS)
    end
  end
  local holder, ms_left = next_to_expire(value)
  return { holder, ms_left, free_index }
end

-- Leaves the queue, and frees the lock after `keep_ms`. Returns 1 if the caller held it, else 0.
-- A waiter that gives up also sends this, which passes on a lock that was just handed off to it.
local function release(token, mode, keep_ms, entry)
  leave_queue(entry)
  local value = read_lock()
  if not is_holder(value, token, mode) then
    grant_to_waiters(value)
    return 0
  end
  if indexes then
    remove_expired_holders()
    call('ZADD', indexes, 'XX', FREE, permit_index(token))
  end
  if keep_ms ~= '0' then
    -- The token gets a '~', so that a renewal that is still in flight no longer matches it.
    if mode == 'x' then
      call('PEXPIRE', lock, keep_ms)
      call('SET', lock, token .. '~' .. value:sub(#token + 1), 'PX', keep_ms)
    else
      remove_expired_holders()
      remove_holder(add_holder(value, token .. '~', mode, keep_ms), token, mode)
    end
    -- The head waiter expects a hand-off. This makes it try again, and so learn the new expiry.
    wake_waiter('0')
  elseif mode ~= 'x' then
    grant_to_waiters(remove_holder(value, token, mode))
  elseif not grant_to_waiters(false) then
    -- A waiter that got the lock has overwritten the key. There was none, so delete it.
    call('DEL', lock)
  end
  return 1
end

-- Makes the caller's lease last for at least `ms`. Returns 1 if it holds the lock, else 0.
local function renew(token, mode, ms)
  if not is_holder(read_lock(), token, mode) then return 0 end
  remove_expired_holders()
  return extend_lease(token, mode, ms) and 1 or 0
end

-- While a cluster slot is moving, Redis may refuse a script that names two keys. So on a cluster a
-- reader or a permit is renewed by the next two operations, which name one key each.
local function renew_holder(token, _, ms)
  if not is_in_holders(token) then return 0 end
  remove_expired_holders()
  call('ZADD', holders, 'GT', format('%d', now_ms() + ms), token)
  return extend_key(holders, ms) and 1 or 0
end

local function renew_marker(_, mode, ms)
  return marker_mode(read_lock()) == mode and extend_key(lock, ms) and 1 or 0
end

-- Returns the next fencing number, which is at least `minimum`, or 0 if the caller is no holder.
-- The number is never below the server's time, so it keeps rising if the counter expires or is lost.
local function fence(token, mode, minimum)
  if not is_holder(read_lock(), token, mode) then return 0 end
  local last = tonumber(call('GET', fence_counter)) or 0
  local number = math.max(last + 1, now_us(), tonumber(minimum))
  local ms_ahead = math.ceil((number - now_us()) / 1000)
  call('SET', fence_counter, format('%d', number), 'PX', format('%d', FENCE_MS + ms_ahead))
  return number
end

-- Returns {holder, milliseconds left, milliseconds held or -1, waiters, tokens}, or 0 if the lock is
-- free. `tokens` lists the readers or permit holders, and is empty for an exclusive lock.
-- The entries of the caller's own Locker are not counted, because it counts its waiting tasks itself.
local function status(token)
  local value = read_lock()
  local ms_left = call('PTTL', lock)
  if not value or ms_left == -2 then return 0 end
  local own_prefix, other_waiters = token:match('^dl1:%x+:'), 0
  for _, entry in ipairs(call('LRANGE', queue, '0', '-1')) do
    if not entry:find(own_prefix, 1, true) then other_waiters = other_waiters + 1 end
  end
  local granted_at = value:match('^dl1.*@(%d+)%+?$')
  local tokens =
    marker_mode(value) and call('ZRANGEBYSCORE', holders, format('(%d', now_ms()), '+inf') or {}
  return {
    tokens[1] or value:sub(1, 512),
    ms_left,
    granted_at and math.max(now_ms() - granted_at, 0) or -1,
    other_waiters,
    tokens,
  }
end

-- Frees the lock whoever holds it, and returns the `status` from just before.
local function force_release(token)
  local before = status(token)
  call('DEL', lock, holders)
  grant_to_waiters(false)
  return before
end

---- Running the operations of this call ----

local operations = {
  acquire = acquire, enqueue = enqueue, vote = vote, release = release,
  renew = renew, renew_holder = renew_holder, renew_marker = renew_marker,
  fence = fence, status = status, force_release = force_release,
}

-- Names the keys of one operation, which begin at KEYS[first], and returns how many it has.
local function select_keys(verb, first)
  local a, b, c = KEYS[first], KEYS[first + 1], KEYS[first + 2]
  if verb == 'renew_marker' then lock = a; return 1 end
  if verb == 'renew_holder' then holders = a; return 1 end
  if verb == 'renew' then lock, holders = a, b; return 2 end
  if verb == 'vote' then lock, holders, intent = a, b, c; return 3 end
  if verb == 'fence' then lock, holders, fence_counter = a, b, c; return 3 end
  lock, holders, queue = a, b, c
  return 3
end

-- Runs an operation on a permit with an index. The set `indexes` follows its other keys.
local function run_with_index(operation, token, mode, number, entry)
  mode = 'p' .. mode:sub(2)
  local reply = operation(token, mode, number, entry)
  update_indexes(token, mode)
  return reply
end

local replies, next_key = {}, 1
for arg = 1, #ARGV - 1, 5 do
  local verb, token, mode, number, entry = unpack(ARGV, arg, arg + 4)
  next_key = next_key + select_keys(verb, next_key)
  indexes = mode:sub(1, 1) == 'i' and KEYS[next_key]
  -- An operation that fails must not stop the others, which belong to other callers.
  local ok, reply
  if indexes then
    next_key = next_key + 1
    ok, reply = pcall(run_with_index, operations[verb], token, mode, number, entry)
  else
    ok, reply = pcall(operations[verb], token, mode, number, entry)
  end
  if not ok then
    reply = { err = type(reply) == 'table' and reply.err or tostring(reply) }
  end
  replies[#replies + 1] = reply
end
return replies
