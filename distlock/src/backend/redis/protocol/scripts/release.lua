-- Releases exclusive locks that nobody waits for. KEYS are the locks, and ARGV their values as the
-- holders wrote them; where the server wrote one, only its token is right.
-- The answer has a digit for each: 1 released, 0 not ours, 2 ours but awaited, and left as it is.

-- One lock alone is the most common call, and needs no table.
local values
if KEYS[2] then
  values = redis.call('MGET', unpack(KEYS))
else
  local value = redis.pcall('GET', KEYS[1])
  if value == ARGV[1] then return redis.call('DEL', KEYS[1]) end
  if type(value) == 'table' and not value.err:find('WRONGTYPE', 1, true) then return value end
  values = { value }
end

local function judge(value, written)
  if type(value) ~= 'string' or value:find(written:match('^.*@'), 1, true) ~= 1 then return '0' end
  return value:byte(-1) == 43 and '2' or '1' -- 43 is +
end

local answers, ours = {}, {}
for i = 1, #KEYS do
  answers[i] = values[i] == ARGV[i] and '1' or judge(values[i], ARGV[i])
  if answers[i] == '1' then ours[#ours + 1] = KEYS[i] end
end
if ours[1] then redis.call('DEL', unpack(ours)) end
return table.concat(answers)
