-- Every operation of the Redis store. `requests.py` describes the keys, and the meaning is that of
-- `ledger/_windows.py`. docs/stores.md has the layout of the keys, which is a stored format.
--
-- ARGV[1] names the operation, and ARGV[i + 1] describes KEYS[i] with six numbers. All is read and
-- worked out before the first write, so an error changes nothing. Times are in microseconds.

local pack, unpack, sub, min, max = struct.pack, struct.unpack, string.sub, math.min, math.max

-- Up to this many grants a bucket is exact. Later ones share slots of this fraction of the window.
local SLOTS = 64
local MOST_WINDOWS_OWED = 2
local HEADER, HEADER_SIZE = '<dddd', 32 -- created, updated, used, owed
local ENTRY, ENTRY_SIZE = '<dI4', 12 -- when it expires, and its tokens or its latency
local BUCKET = 0 -- the first number of a description; a tracker has 1

local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]

local function described(index)
  return unpack('<dddddd', ARGV[index + 1])
end

local function write(key, value, expires)
  redis.call('SET', key, value, 'PX', string.format('%.0f', (expires - now) / 1000 + 2))
end

-- Buckets

local function append(bucket, expires, tokens)
  local grants = bucket.grants
  if #grants >= SLOTS * ENTRY_SIZE then
    local last_expires, last_tokens = unpack(ENTRY, grants, #grants - ENTRY_SIZE + 1)
    local slot = bucket.window / SLOTS
    -- Merged tokens leave with the newest of them, so the limit is never exceeded.
    if math.floor(last_expires / slot) == math.floor(expires / slot) then
      grants, tokens = sub(grants, 1, -ENTRY_SIZE - 1), tokens + last_tokens
    end
  end
  bucket.grants = grants .. pack(ENTRY, expires, tokens)
end

-- Tokens that come free at `at` pay the bucket's debt first.
local function release(bucket, tokens, at)
  local paid = min(tokens, bucket.owed)
  bucket.used, bucket.owed = bucket.used - tokens + paid, bucket.owed - paid
  if paid > 0 then
    append(bucket, at + bucket.window, paid)
  end
end

local function read_bucket(key, window)
  local bucket = { key = key, window = window, created = now, now = now, used = 0, owed = 0, grants = '' }
  local value = redis.call('GET', key)
  if value then
    bucket.created, bucket.now, bucket.used, bucket.owed = unpack(HEADER, value)
    bucket.now = max(now, bucket.now) -- the server's clock may have been put back
    bucket.grants = sub(value, HEADER_SIZE + 1)
    while #bucket.grants > 0 do
      local expires, tokens = unpack(ENTRY, bucket.grants)
      if expires > bucket.now then
        break
      end
      bucket.grants = sub(bucket.grants, ENTRY_SIZE + 1)
      release(bucket, tokens, expires)
    end
  end
  return bucket
end

local function write_bucket(bucket)
  local windows = bucket.owed > 0 and 1 + MOST_WINDOWS_OWED or 1
  local header = pack(HEADER, bucket.created, bucket.now, bucket.used, bucket.owed)
  write(bucket.key, header .. bucket.grants, bucket.now + windows * bucket.window)
end

local function charge(bucket, tokens)
  bucket.used = bucket.used + tokens
  append(bucket, bucket.now + bucket.window, tokens)
end

-- The wait until that many tokens have come free.
local function wait_for(bucket, tokens)
  if tokens <= 0 or bucket.used == 0 then
    return 0
  end
  local windows = 0
  if bucket.owed > 0 then
    windows = math.floor((tokens + bucket.owed - 1) / bucket.used)
    tokens = tokens + bucket.owed - windows * bucket.used
  end
  for at = 1, #bucket.grants, ENTRY_SIZE do
    local expires, returning = unpack(ENTRY, bucket.grants, at)
    tokens = tokens - returning
    if tokens <= 0 then
      return expires + windows * bucket.window - bucket.now
    end
  end
  return math.huge
end

-- Latency trackers

-- The least of the live samples, and the wait until too few are left. Too few give 0 and 0.
local function read_tracker(key, fewest)
  local samples = redis.call('GET', key) or ''
  local count, least, wait = 0, math.huge, 0
  for at = #samples - ENTRY_SIZE + 1, 1, -ENTRY_SIZE do
    local expires, latency = unpack(ENTRY, samples, at)
    if expires <= now then
      break
    end
    count, least = count + 1, min(least, latency)
    if count == fewest then
      wait = expires - now
    end
  end
  return wait > 0 and least or 0, wait
end

-- Operations

-- The reply has five numbers for each key. For a bucket they are the tokens that were in use, the
-- wait until this cost fits again, the wait for the next token, and the two times of a receipt.
-- For a tracker they are its latency, and the wait until it is unknown again.
local function decide(spends)
  local buckets, rows, granted = {}, {}, true
  for index = 1, #KEYS do
    local kind, window, limit, cost = described(index)
    if kind == BUCKET then
      local bucket = read_bucket(KEYS[index], window)
      bucket.limit, bucket.cost = limit, cost
      buckets[index] = bucket
      granted = granted and (cost == 0 or bucket.used + cost <= limit)
    else
      local _, threshold, _, _, fewest = described(index)
      local latency, wait = read_tracker(KEYS[index], fewest)
      rows[index] = pack('<ddddd', latency, wait, 0, 0, 0)
      granted = granted and latency < threshold
    end
  end
  for index, bucket in pairs(buckets) do
    local used, cost = bucket.used, bucket.cost
    if granted and spends and cost > 0 then
      charge(bucket, cost)
      write_bucket(bucket)
    end
    local repeat_wait = cost > 0 and wait_for(bucket, bucket.used + cost - bucket.limit) or 0
    rows[index] = pack('<ddddd', used, repeat_wait, wait_for(bucket, 1), bucket.created, bucket.now)
  end
  return (granted and 'y' or 'n') .. table.concat(rows)
end

-- The reply has a letter for each key: all of it fitted, the rest is owed, or some is unpaid.
local function spend(bucket, limit, tokens)
  local fitting = min(tokens, limit - bucket.used)
  local carried = min(tokens - fitting, MOST_WINDOWS_OWED * limit - bucket.owed)
  if fitting > 0 then
    charge(bucket, fitting)
  end
  bucket.owed = bucket.owed + carried
  return fitting + carried < tokens and 'u' or carried > 0 and 'o' or 'f'
end

local function refund(bucket, _, tokens, created, granted)
  local returns = granted + bucket.window
  -- A bucket that was made after a reset, or whose grant has returned, holds none of these tokens.
  local left = bucket.created == created and returns > bucket.now and tokens or 0
  local kept, freed = {}, 0
  for at = 1, #bucket.grants, ENTRY_SIZE do
    local expires, held = unpack(ENTRY, bucket.grants, at)
    local taken = expires >= returns and min(left, held) or 0
    left, freed = left - taken, freed + taken
    if taken < held then
      kept[#kept + 1] = pack(ENTRY, expires, held - taken)
    end
  end
  bucket.grants = table.concat(kept)
  release(bucket, freed, bucket.now)
  return ''
end

local function change_each(change)
  local buckets, letters = {}, {}
  for index = 1, #KEYS do
    local _, window, limit, tokens, created, granted = described(index)
    buckets[index] = read_bucket(KEYS[index], window)
    letters[index] = change(buckets[index], limit, tokens, created, granted)
  end
  for _, bucket in ipairs(buckets) do
    if bucket.used > 0 then
      write_bucket(bucket)
    else
      redis.call('DEL', bucket.key)
    end
  end
  return table.concat(letters)
end

local operation = ARGV[1]
if operation == 'take' or operation == 'peek' then
  return decide(operation == 'take')
elseif operation == 'spend' then
  return change_each(spend)
elseif operation == 'refund' then
  return change_each(refund)
elseif operation == 'reset' then
  for _, key in ipairs(KEYS) do
    redis.call('DEL', key)
  end
elseif operation == 'report' then
  for index, key in ipairs(KEYS) do
    local _, ttl, most, latency = described(index)
    local samples = (redis.call('GET', key) or '') .. pack(ENTRY, now + ttl, latency)
    write(key, sub(samples, -most * ENTRY_SIZE), now + ttl)
  end
end
return ''
