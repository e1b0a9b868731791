-- Releases exclusive locks that nobody waits for: KEYS are the locks, ARGV their tokens.
-- The answer has a digit for each: 1 released, 0 not ours, 2 ours but awaited, and left as it is.

local values = redis.call('MGET', unpack(KEYS))
local answers, ours = {}, {}
for i = 1, #KEYS do
  local value, token = values[i], ARGV[i]
  if not value or value:byte(#token + 1) ~= 64 or value:find(token, 1, true) ~= 1 then -- 64 is @
    answers[i] = '0'
  elseif value:byte(-1) == 43 then -- +
    answers[i] = '2'
  else
    answers[i] = '1'
    ours[#ours + 1] = KEYS[i]
  end
end
if ours[1] then redis.call('DEL', unpack(ours)) end
return table.concat(answers)
