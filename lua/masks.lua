-- Notes which buckets some masked callers stand for, for operators. It is a script of its own, and
-- no part of a decision.
--
-- A caller that was only on the dashboard is kept apart from one that was logged or that an operator
-- has asked about, so that a flood of refusals pushes out only its like.
--
-- KEYS     the hash of records; the sorted sets of the ids of passing callers and of lasting ones,
--          in which a score is Unix seconds
-- ARGV     for each set, the most that it holds and the seconds for which it keeps one; then for
--          each caller: its id, its record, and 1 if it is lasting
-- Expires: a lasting caller's time after the last write.

local records, passing, lasting = KEYS[1], KEYS[2], KEYS[3]
local now_s = tonumber(redis.call('TIME')[1])
for i = 5, #ARGV, 3 do
  local id = ARGV[i]
  redis.call('HSET', records, id, ARGV[i + 1])
  redis.call('ZREM', passing, id)
  local is_lasting = ARGV[i + 2] == '1' or redis.call('ZSCORE', lasting, id)
  redis.call('ZADD', is_lasting and lasting or passing, now_s, id)
end

local function drop(set, ids)
  for _, id in ipairs(ids) do
    redis.call('HDEL', records, id)
    redis.call('ZREM', set, id)
  end
end

for i, set in ipairs({ passing, lasting }) do
  local most, kept_s = tonumber(ARGV[2 * i - 1]), tonumber(ARGV[2 * i])
  drop(set, redis.call('ZRANGE', set, 0, -1 - most))
  drop(set, redis.call('ZRANGEBYSCORE', set, '-inf', now_s - kept_s, 'LIMIT', 0, 200))
end
for _, key in ipairs(KEYS) do
  redis.call('PEXPIREAT', key, string.format('%d', (now_s + tonumber(ARGV[4])) * 1000))
end
