-- Renews exclusive locks: KEYS are the locks, ARGV a token and milliseconds for each.
-- The answer has a digit for each: 1 renewed, 0 not ours.
-- An expiry is never brought forward, since a renewal that arrives late must not cut a min_hold
-- short. It is written even then, so that a WAIT behind this has something to wait for.

local values = redis.call('MGET', unpack(KEYS))
local answers = {}
for i = 1, #KEYS do
  local value, token = values[i], ARGV[2 * i - 1]
  if value and value:byte(#token + 1) == 64 and value:find(token, 1, true) == 1 then -- 64 is @
    local ms = math.max(redis.call('PTTL', KEYS[i]), tonumber(ARGV[2 * i]))
    -- On Kvrocks the key can have expired since it was read.
    answers[i] = redis.call('PEXPIRE', KEYS[i], string.format('%d', ms)) == 1 and '1' or '0'
  else
    answers[i] = '0'
  end
end
return table.concat(answers)
