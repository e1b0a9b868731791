-- Returns a counter, and overwrites it if a value is given. Returns false instead if the fencing
-- number is lower than the highest seen so far.
--
-- A read also records its fencing number. Otherwise a stale holder could still write between the
-- new holder's read and its write. The numbers are compared as zero-padded text, because Lua would
-- round large ones.
local key, fence, value = KEYS[1], ARGV[1], ARGV[2]
local stored = redis.call('HMGET', key, 'fence', 'value', 'accepted')
if stored[1] and fence < stored[1] then return false end
if value then
  redis.call('HSET', key, 'fence', fence, 'value', value, 'accepted', (stored[3] or 0) + 1)
else
  redis.call('HSET', key, 'fence', fence)
end
return tonumber(stored[2] or 0)
