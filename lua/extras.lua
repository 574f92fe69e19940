-- Handles the charges that are more than a plain take: bans, pauses, delays, leases, refunds, receipts,
-- layers and closed limits. It is loaded only for a batch that has such a charge, so that the others cost less.
--
-- After the request's own keys and costs, each such charge adds, in this order:
-- keys    its ban's, if its limit bans or can be paused, and the action is TAKE, FORCE, CONFIRM,
--         ABANDON or PAUSE; then one for each limit beneath its own
-- notes   with a ban's key, the lengths if bans grow; then one if its algorithm has notes; then,
--         for UNDO, the time at which the cost was taken

local _, module = ...

local TAKE, REFUND, FORCE, REDEEM, UNDO, CONFIRM, ABANDON = 0, 1, 2, 3, 4, 5, 6
local CLEAR, ONCE, PAUSE, RELEASE = 7, 8, 9, 10 -- RENEW is the last.
local BANNED = 8
local CHANGES_A_COUNT = { [TAKE] = true, [REFUND] = true, [FORCE] = true, [UNDO] = true, [CLEAR] = true, [ONCE] = true }
local HAS_BAN_KEY = { [TAKE] = true, [FORCE] = true, [CONFIRM] = true, [ABANDON] = true, [PAUSE] = true }

return function(numbers, state_of_key, counters, now_us)
  local receipt -- This is the state of the receipt that the current request redeems, if any.

  local function judge(extra, over)
    local state, limit, cost, action = extra.state, extra.limit, extra.cost, extra.action
    -- A closed limit makes no new key. Its caller's charge then does nothing, and says so.
    if limit.is_closed and state.used == 0 and CHANGES_A_COUNT[action] then
      extra.has_no_room, extra.cost, cost, numbers[extra.place] = true, 0, 0, 0
    end
    if action == REDEEM or action == ONCE then
      receipt = state
      return (state.used == 0) == (action == REDEEM)
    elseif action == REFUND or action == UNDO then
      state.asked = math.max(state.asked - 2 * cost, -state.used) -- The driver has just added it.
    end
    if action ~= TAKE then
      return false
    end
    if over and cost > 0 and state.asked <= limit.size then
      extra.excess = state.used + state.asked - limit.size
      extra.asked = state.asked
    end
    if limit.algorithm.delay and cost > 0 then
      local late_us
      extra.ahead = state.asked - cost
      extra.delay_us, late_us = limit.algorithm.delay(state, extra.ahead, extra.note)
      over = over or late_us > 0
    end
    return over or (extra.ban and math.max(extra.ban.end_us, extra.ban.pause_end_us) > now_us)
  end

  local function refund(state, limit, cost, taken_us)
    local amount = math.min(cost, state.used)
    if amount > 0 then
      amount = limit.algorithm.refund(state, amount, taken_us, now_us)
      state.used, state.dirty = state.used - amount, true
    end
  end

  local function clear(state, limit)
    state.used, state.dirty = 0, true
    counters.close(state)
    counters.open(state, limit)
  end

  local function raise_beneath(extra, cost)
    for i, limit in ipairs(extra.beneath) do
      counters.raise(extra.lower[i], limit, cost, limit.denied_cap)
    end
  end

  -- Makes a charge that is no take, and returns whether what it names was gone.
  local function adjust(extra, over, refused)
    local state, limit, action = extra.state, extra.limit, extra.action
    local cost = extra.cost
    if receipt and refused then
      return over -- It has been settled or reported before.
    elseif action == FORCE and cost > 0 then
      counters.raise(state, limit, cost, math.huge)
      raise_beneath(extra, cost)
      -- No request is refused for this cost, so this is the moment for a ban.
      if extra.ban and state.used >= limit.size then
        module('b').strike(extra.ban, 1, state.used + 1 - limit.size, now_us)
      end
    elseif action == CLEAR then
      clear(state, limit)
      for i, lower in ipairs(extra.beneath) do
        clear(extra.lower[i], lower)
      end
    elseif action == ONCE and not extra.has_no_room then
      state.used, state.dirty = 1, true
    elseif action == REFUND or action == UNDO then
      local taken_us = extra.taken_us or (receipt and receipt.taken_us)
      refund(state, limit, cost, taken_us)
      for i, lower in ipairs(extra.beneath) do
        -- So near its cap, a limit beneath may never have counted this cost.
        if extra.lower[i].used + cost <= lower.denied_cap then
          refund(extra.lower[i], lower, cost, taken_us)
        end
      end
    elseif action == REDEEM then
      state.used, state.dirty = 0, true
    elseif action == CONFIRM then
      module('b').confirm(extra.ban, cost, limit.size - state.used, now_us)
    elseif action == ABANDON then
      module('b').abandon(extra.ban, cost, limit.algorithm.wait(state, 0, now_us), now_us)
    elseif action == PAUSE then
      module('b').pause(extra.ban, cost * 1000, now_us)
    elseif action >= RELEASE then
      return not limit.algorithm[action == RELEASE and 'release' or 'renew'](state, extra.note)
    end
    return over
  end

  -- Completes a take, and returns its outcome as its delay and its ban change it.
  local function finish(extra, denied, flags, left, wait_us, reset_us)
    local limit, ban, delay_us = extra.limit, extra.ban, 0
    if extra.cost > 0 and (not denied or limit.count_denied) then
      raise_beneath(extra, extra.cost)
    end
    if extra.ahead and denied then
      wait_us = math.max(wait_us, (select(2, limit.algorithm.delay(extra.state, extra.ahead, extra.note))))
    elseif extra.ahead then
      delay_us = extra.delay_us
    end
    if ban and extra.excess then
      module('b').strike(ban, extra.asked, extra.excess, now_us)
    elseif ban and limit.provisional and extra.cost > 0 and not denied then
      module('b').add_pending(ban, extra.cost, now_us)
    end
    local banned_us = ban and math.max(ban.end_us, ban.pause_end_us) - now_us or 0
    if banned_us > 0 then
      left = limit.read_only and left or 0
      return flags + BANNED, left, math.max(denied and wait_us or 0, banned_us), math.max(reset_us, banned_us), delay_us
    end
    return flags, left, wait_us, reset_us, delay_us
  end

  local function open_ban(state, limit)
    -- The driver tells a changed rule by the bytes from the 18th on.
    limit.ban = limit.ban
      or {
        algorithm = module('b'),
        period_us = limit.block_us,
        read_only = limit.read_only, -- A look under another `block_for` must not shorten the ban.
        packed = struct.pack('<ddBdB', 0, 0, 0, limit.block_us, limit.read_only and 1 or 0),
      }
    if state.limit ~= limit.ban then
      counters.open(state, limit.ban)
    end
    return state
  end

  -- Returns a request's extras by charge, and the places of its last number and its last key.
  return function(plan, at, last_key)
    local extras = { judge = judge, adjust = adjust, finish = finish }
    local next_at, next_key = at + #plan, last_key + #plan
    receipt = nil
    for i = 1, #plan do
      local details = plan.details[i]
      if details then
        local limit, action, beneath = plan[i], details.action, details.beneath
        local extra = {
          state = state_of_key[last_key + i],
          limit = limit,
          cost = numbers[at + i],
          place = at + i,
          action = action,
          beneath = beneath,
          ban = false,
          note = false,
        }
        if (limit.block_us > 0 or limit.pausable) and HAS_BAN_KEY[action] then
          next_key = next_key + 1
          extra.ban = open_ban(state_of_key[next_key], limit)
          extra.ban.lengths = false
          if limit.bans_grow then
            next_at = next_at + 1
            extra.ban.lengths = ARGV[numbers[next_at]]
          end
        end
        if #beneath > 0 then
          extra.lower = { unpack(state_of_key, next_key + 1, next_key + #beneath) }
          next_key = next_key + #beneath
          module('layers')(extra, counters, now_us)
        end
        if limit.algorithm.has_note then
          next_at = next_at + 1
          extra.note = ARGV[numbers[next_at]]
        end
        if action == UNDO then
          next_at = next_at + 1
          extra.taken_us = struct.unpack('<d', ARGV[numbers[next_at]])
        end
        extras[i] = extra
      end
    end
    return extras, next_at, next_key
  end
end
