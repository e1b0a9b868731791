-- Renews exclusive locks: KEYS are the locks, ARGV a token and milliseconds for each.
-- The answer has a digit for each: 1 renewed, 0 not ours.

local values = redis.call('MGET', unpack(KEYS))
local answers = {}
for i = 1, #KEYS do
  local value, token = values[i], ARGV[2 * i - 1]
  if value and value:byte(#token + 1) == 64 and value:find(token, 1, true) == 1 then -- 64 is @
    redis.call('PEXPIRE', KEYS[i], ARGV[2 * i])
    answers[i] = '1'
  else
    answers[i] = '0'
  end
end
return table.concat(answers)
