-- Releases exclusive locks that nobody waits for. This costs the server far less than lock.lua.
--
-- KEYS are the locks, and ARGV has the value that each holder believes its lock to have. If
-- lock.lua granted the lock, only the token in that value is right, and the time after it is not.
-- The reply has a digit for each lock: 1 if it was released, 0 if it is not the caller's, and 2 if
-- it is the caller's but may have waiters. Such a lock is left as it is, for lock.lua to hand off.

local values
if KEYS[2] then
  values = redis.call('MGET', unpack(KEYS))
else
  -- The fast path for one lock gains about 5% in the benchmark's workload of one task.
  local value = redis.pcall('GET', KEYS[1])
  if value == ARGV[1] then return redis.call('DEL', KEYS[1]) end
  if type(value) == 'table' and not value.err:find('WRONGTYPE', 1, true) then return value end
  values = { value }
end

-- The digit for a lock whose value differs from the expected one, perhaps only after the token.
local function compare_tokens(value, expected)
  if type(value) ~= 'string' or value:find(expected:match('^.*@'), 1, true) ~= 1 then return '0' end
  return value:sub(-1) == '+' and '2' or '1'
end

local digits, to_delete = {}, {}
for i = 1, #KEYS do
  digits[i] = values[i] == ARGV[i] and '1' or compare_tokens(values[i], ARGV[i])
  if digits[i] == '1' then to_delete[#to_delete + 1] = KEYS[i] end
end
if to_delete[1] then redis.call('DEL', unpack(to_delete)) end
return table.concat(digits)
