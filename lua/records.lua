-- Changes overrides or accounts, and notes which in a stream that every instance follows. It is a
-- script of its own, and no part of a decision.
--
-- KEYS     the hash of records, the stream of changes
-- ARGV     the number of entries that the stream keeps, and the most ids in one entry; then for
--          each change: its id, the record that it must now have (empty for any, `absent` for
--          none), and the new record (empty to remove it)
-- Reply    the number of records changed
-- Expires: never, so that eviction of the `volatile-` kinds spares them.

local feed_length, ids_per_entry = ARGV[1], tonumber(ARGV[2])
local changed = {}
for i = 3, #ARGV, 3 do
  local id, expected, record = ARGV[i], ARGV[i + 1], ARGV[i + 2]
  if expected == '' or (redis.call('HMGET', KEYS[1], id)[1] or 'absent') == expected then
    if record ~= '' then
      redis.call('HSET', KEYS[1], id, record)
      changed[#changed + 1] = id
    elseif redis.call('HDEL', KEYS[1], id) == 1 then
      changed[#changed + 1] = id
    end
  end
end
for first = 1, #changed, ids_per_entry do
  local ids = table.concat(changed, ' ', first, math.min(first + ids_per_entry - 1, #changed))
  redis.call('XADD', KEYS[2], 'MAXLEN', feed_length, '*', 'ids', ids)
end
return #changed
