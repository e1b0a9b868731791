-- One operation on a lock in Redisson's format: a hash from its owner to a count of re-entries.
-- KEYS are the lock and, for a fence, its counter. ARGV are the verb, our token, milliseconds, the
-- unlock channel, and 'S' where channels are sharded. Each but 'evict' is safe to run twice.

local call, format = redis.call, string.format
local lock, verb, token, ms, channel = KEYS[1], ARGV[1], ARGV[2], ARGV[3], ARGV[4]
local FENCE_MS = 60000 -- as in lock.lua

local kind = call('TYPE', lock)
if type(kind) == 'table' then kind = kind.ok end -- Kvrocks answers with a plain string
local is_ours = kind == 'hash' and call('HEXISTS', lock, token) == 1

-- {an owner, milliseconds left or -1}. A key of another type is someone else's lock.
local function describe()
  local owners = kind == 'hash' and call('HKEYS', lock) or {}
  return { (owners[1] or ''):sub(1, 512), call('PTTL', lock) }
end

-- On a cluster, Redisson's own setting decides which kind of channel its waiters listen on.
local function wake()
  redis.pcall('PUBLISH', channel, '0')
  if ARGV[5] == 'S' then redis.pcall('SPUBLISH', channel, '0') end
end

-- Makes the lock last for at least `ms`. A request that arrives late must not cut a min_hold short.
-- It returns 0 if the key is gone: on Kvrocks a key can expire between two commands of a script.
local function prolong()
  return call('PEXPIRE', lock, format('%d', math.max(call('PTTL', lock), tonumber(ms))))
end

if verb == 'acquire' then
  if is_ours then
    if prolong() == 1 then return 1 end
  elseif kind ~= 'none' then
    local status = describe()
    -- A Kvrocks that crashed between the two writes below has left a lock that would never expire.
    if status[2] == -1 and status[1]:find('dl1:', 1, true) == 1 then
      call('PEXPIRE', lock, ms)
      status[2] = tonumber(ms)
    end
    return status
  end
  call('HSET', lock, token, '1')
  -- A script is not undone by an error, and a lock must not stay without an expiry.
  local expiry = redis.pcall('PEXPIRE', lock, ms)
  if expiry ~= 1 then call('HDEL', lock, token) end
  return expiry
elseif verb == 'status' or verb == 'evict' then
  local status = describe()
  if status[2] == -2 then return 0 end -- there is no such key
  if verb == 'evict' then
    call('DEL', lock)
    wake()
  end
  return status
elseif not is_ours then
  return 0
elseif verb == 'fence' then
  local time = call('TIME')
  local now = time[1] * 1000000 + time[2]
  local number = math.max((tonumber(call('GET', KEYS[2])) or 0) + 1, now)
  local life = FENCE_MS + math.ceil((number - now) / 1000)
  call('SET', KEYS[2], format('%d', number), 'PX', format('%d', life))
  return number
elseif verb == 'renew' then
  return prolong()
elseif ms == '0' then
  call('DEL', lock)
  wake()
else
  -- Kept under a changed name, which a renewal that is still on its way does not match.
  prolong() -- the first write, since a server with no memory left would refuse HSET as the first
  call('HSET', lock, token .. '~', '1')
  call('PEXPIRE', lock, ms) -- after HSET, which makes a new key if the old one has just expired
  call('HDEL', lock, token) -- last, so that a release which a crash cuts short can run again
  wake() -- so that waiters learn of the new expiry
end
return 1
