-- Reads a counter, or writes it if given a value. Refuses a fencing number below the highest seen.
-- A read raises the bar too, or an overtaken writer could slip in between it and its write.
-- The numbers are padded text, since Lua would round large ones.
local key, fence, value = KEYS[1], ARGV[1], ARGV[2]
local cell = redis.call('HMGET', key, 'fence', 'value', 'accepted')
if cell[1] and fence < cell[1] then return false end
if value then
  redis.call('HSET', key, 'fence', fence, 'value', value, 'accepted', (cell[3] or 0) + 1)
else
  redis.call('HSET', key, 'fence', fence)
end
return tonumber(cell[2] or 0)
