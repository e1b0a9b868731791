-- Renews exclusive locks. KEYS are the locks, and ARGV has a token and milliseconds for each.
-- The reply has a digit for each lock: 1 if it was renewed, and 0 if it is not the caller's.
--
-- An expiry is never shortened, because a renewal that arrives late must not cut a min_hold short.
-- It is written even when it does not change, so that a WAIT that follows has a write to wait for.

local values = redis.call('MGET', unpack(KEYS))
local digits = {}
for i = 1, #KEYS do
  local value, token = values[i], ARGV[2 * i - 1]
  if value and value:find(token, 1, true) == 1 and value:sub(#token + 1, #token + 1) == '@' then
    local ms = math.max(redis.call('PTTL', KEYS[i]), tonumber(ARGV[2 * i]))
    -- On Kvrocks the key can have expired since it was read, so the result of the write decides.
    digits[i] = redis.call('PEXPIRE', KEYS[i], string.format('%d', ms)) == 1 and '1' or '0'
  else
    digits[i] = '0'
  end
end
return table.concat(digits)
