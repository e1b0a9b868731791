-- Releases exclusive locks that nobody waits for: KEYS are the locks, ARGV their tokens.
-- The answer has a digit for each: 1 released, 0 not ours, 2 ours but awaited, and left as it is.

local function judge(value, token)
  if type(value) ~= 'string' or value:byte(#token + 1) ~= 64 -- 64 is @
    or value:find(token, 1, true) ~= 1 then
    return '0'
  end
  return value:byte(-1) == 43 and '2' or '1' -- 43 is +
end

-- One lock alone is the most common call, and needs no table.
if not KEYS[2] then
  local value = redis.pcall('GET', KEYS[1])
  if type(value) == 'table' and value.err:sub(1, 9) ~= 'WRONGTYPE' then return value end
  local answer = judge(value, ARGV[1])
  if answer == '1' then redis.call('DEL', KEYS[1]) end
  return answer
end

local values = redis.call('MGET', unpack(KEYS))
local answers, ours = {}, {}
for i = 1, #KEYS do
  answers[i] = judge(values[i], ARGV[i])
  if answers[i] == '1' then ours[#ours + 1] = KEYS[i] end
end
if ours[1] then redis.call('DEL', unpack(ours)) end
return table.concat(answers)
