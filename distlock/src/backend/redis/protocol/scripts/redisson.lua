-- Runs one operation on a lock in Redisson's format, which is a hash from its owner to a count of
-- re-entries. docs/redis-format.md describes it.
--
-- KEYS are the lock and, for a fence, its counter. ARGV are the verb, the owner token, a number of
-- milliseconds, the unlock channel, and 'S' if the server has sharded channels. Every operation
-- except `force_release` is safe to run twice. lock.lua explains the precautions for Kvrocks.

local call, format = redis.call, string.format
local lock, fence_counter = KEYS[1], KEYS[2]
local verb, token, ms, channel, is_sharded = ARGV[1], ARGV[2], ARGV[3], ARGV[4], ARGV[5] == 'S'
local FENCE_MS = 60000 -- A fencing counter expires this long after the time that its number encodes.

local key_type = call('TYPE', lock)
if type(key_type) == 'table' then key_type = key_type.ok end -- Kvrocks replies with a plain string.
local is_ours = key_type == 'hash' and call('HEXISTS', lock, token) == 1

-- Returns {an owner, the key's PTTL}. A key of another type counts as someone else's lock.
local function read_status()
  local owners = key_type == 'hash' and call('HKEYS', lock) or {}
  return { (owners[1] or ''):sub(1, 512), call('PTTL', lock) }
end

-- On a cluster, a setting of Redisson's decides which kind of channel its waiters listen on, so
-- this publishes on both.
local function notify_waiters()
  redis.pcall('PUBLISH', channel, '0')
  if is_sharded then redis.pcall('SPUBLISH', channel, '0') end
end

-- Makes the lock last for at least `ms`. Returns 1, or 0 if the key has expired meanwhile. It never
-- shortens the expiry, because a request that arrives late must not cut a min_hold short.
local function extend_lock()
  return call('PEXPIRE', lock, format('%d', math.max(call('PTTL', lock), tonumber(ms))))
end

if verb == 'acquire' then
  if is_ours then
    if extend_lock() == 1 then return 1 end
  elseif key_type ~= 'none' then
    local status = read_status()
    -- A crash of Kvrocks between the two writes below leaves a lock that would never expire.
    if status[2] == -1 and status[1]:find('dl1:', 1, true) == 1 then
      call('PEXPIRE', lock, ms)
      status[2] = tonumber(ms)
    end
    return status
  end
  call('HSET', lock, token, '1')
  -- An error does not undo a script's earlier writes, and a lock must not stay without an expiry.
  local expiry_reply = redis.pcall('PEXPIRE', lock, ms)
  if expiry_reply ~= 1 then call('HDEL', lock, token) end
  return expiry_reply
elseif verb == 'status' or verb == 'force_release' then
  local status = read_status()
  if status[2] == -2 then return 0 end -- There is no such key.
  if verb == 'force_release' then
    call('DEL', lock)
    notify_waiters()
  end
  return status
elseif not is_ours then
  return 0 -- The other verbs are only for the holder.
elseif verb == 'fence' then
  -- The number is never below the server's time, so it keeps rising if the counter is lost.
  local time = call('TIME')
  local now_us = time[1] * 1000000 + time[2]
  local number = math.max((tonumber(call('GET', fence_counter)) or 0) + 1, now_us)
  local ms_ahead = math.ceil((number - now_us) / 1000)
  call('SET', fence_counter, format('%d', number), 'PX', format('%d', FENCE_MS + ms_ahead))
  return number
elseif verb == 'renew' then
  return extend_lock()
elseif verb == 'release' and ms == '0' then
  call('DEL', lock)
  notify_waiters()
elseif verb == 'release' then
  -- The lock is kept for min_hold. Its token gets a '~', so that a renewal that is still in flight
  -- no longer matches it. The order of the writes matters.
  extend_lock() -- A server that is out of memory would refuse the HSET as a script's first write.
  call('HSET', lock, token .. '~', '1')
  call('PEXPIRE', lock, ms) -- The HSET has made a new key if the old one has just expired.
  call('HDEL', lock, token) -- This is last, so that a release cut short by a crash can run again.
  notify_waiters() -- They try again, and so learn the new expiry.
else
  return redis.error_reply('unknown verb')
end
return 1
