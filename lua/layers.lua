-- Opens the counters of a caller who has an override.
--
-- Under another rate, a limit's key would drain or expire on another schedule, and so forget what
-- it had counted. An override therefore counts in a key of its own, a layer. The limit itself, and
-- any older override, lie beneath it: they follow each charge on their own terms, and refuse nothing.
--
-- A layer starts from what is already used, also when an override returns after a pause. `view` is
-- the key beneath it, read on the layer's terms. An algorithm's `inherit` takes what it should from that.

return function(extra, counters, now_us)
  local lower, beneath = extra.lower, extra.beneath
  for i = #beneath, 1, -1 do
    local state, limit = lower[i - 1] or extra.state, beneath[i - 1] or extra.limit
    local view = limit.inherits and not state.has_inherited and { key = lower[i].key, used = 0 }
    if view then
      if lower[i].dirty then
        counters.close(lower[i])
      end
      limit.algorithm.load(view, limit, lower[i].stored, now_us)
    end
    counters.open(lower[i], beneath[i])
    counters.open(state, limit)
    if view then
      state.has_inherited = true
      limit.algorithm.inherit(state, view, lower[i])
    end
  end
end
