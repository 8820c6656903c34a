-- What a script's operators are rewritten to. Each leaves the common case to Lua, and asks the host about the rest.
-- The last argument is the expression as the script has it.

---@class OperatorHost
---@field overflowing fun(operator: string, left: integer, right: integer): any The exact result.
---@field equal fun(left: any, right: any, expression: string): boolean
---@field key fun(value: userdata): any

---@type OperatorHost
local host = ...
local type, number_type, error = type, math.type, error

--- An estimate in floats that is nearer to zero than this cannot have overflowed.
local SAFE <const> = 2.0 ^ 62
local LEAST <const> = math.mininteger
local UUID_LENGTH <const> = 36

---@param expression string
local function refuse_nil(expression)
    error("attempt to perform arithmetic on a nil value in `" .. expression .. "`", 3)
end

local operators = {}

---@param left any
---@param right any
---@param expression string
---@return any
function operators.add(left, right, expression)
    if left == nil or right == nil then refuse_nil(expression) end
    local result = left + right
    if number_type(result) == "integer" then
        local estimate = left + 0.0 + right
        if estimate >= SAFE or estimate <= -SAFE then return host.overflowing("+", left + 0, right + 0) end
    end
    return result
end

---@param left any
---@param right any
---@param expression string
---@return any
function operators.subtract(left, right, expression)
    if left == nil or right == nil then refuse_nil(expression) end
    local result = left - right
    -- The difference of two dates is an integer too.
    if number_type(result) == "integer" and type(right) ~= "userdata" then
        local estimate = left + 0.0 - right
        if estimate >= SAFE or estimate <= -SAFE then return host.overflowing("-", left + 0, right + 0) end
    end
    return result
end

---@param left any
---@param right any
---@param expression string
---@return any
function operators.multiply(left, right, expression)
    if left == nil or right == nil then refuse_nil(expression) end
    local result = left * right
    if number_type(result) == "integer" then
        local estimate = left * 1.0 * right
        if estimate >= SAFE or estimate <= -SAFE then return host.overflowing("*", left + 0, right + 0) end
    end
    return result
end

---@param value any
---@param expression string
---@return any
function operators.negate(value, expression)
    if value == nil then refuse_nil(expression) end
    local result = -value
    if result == LEAST and type(value) ~= "userdata" and number_type(result) == "integer" then
        return host.overflowing("-", 0, LEAST)
    end
    return result
end

---@param left any
---@param right any
---@param expression string
---@return any
function operators.floor_divide(left, right, expression)
    if left == nil or right == nil then refuse_nil(expression) end
    local result = left // right
    if result == LEAST and right == -1 and number_type(result) == "integer" and type(left) ~= "userdata" then
        return host.overflowing("-", 0, LEAST)
    end
    return result
end

---@param left any
---@param right any
---@param expression string
---@return boolean
function operators.equal(left, right, expression)
    if left == nil or right == nil then return left == right end
    local kind = type(left)
    if kind == type(right) and kind ~= "userdata" then
        if left == right then return true end
        if kind ~= "string" or #left ~= UUID_LENGTH then return false end
    end
    return host.equal(left, right, expression)
end

--- For a `char(n)` column, whose trailing spaces are no part of its value.
---@param left any
---@param right any
---@param expression string
---@return boolean
function operators.equal_unpadded(left, right, expression)
    if type(left) == "string" then left = left:match("^.*[^ ]") or "" end
    if type(right) == "string" then right = right:match("^.*[^ ]") or "" end
    return operators.equal(left, right, expression)
end

---@param value any
---@return any
function operators.key(value)
    if type(value) == "userdata" then return host.key(value) end
    return value
end

return operators
