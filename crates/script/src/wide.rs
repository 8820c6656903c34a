//! Integers that have outgrown 64 bits. They stay exact, and become ordinary integers again as soon as they fit.
//!
//! Hash functions overflow on purpose, and then use only the low 64 bits. So those are always kept, and the bit
//! operators work on them as they would if the integer had wrapped around.

use bigdecimal::BigDecimal;
use mlua::{IntoLua, Lua, MetaMethod, UserData, UserDataMethods, Value};

use crate::decimal::{self, Decimal};
use crate::error::bad_value;

#[derive(Clone, Copy)]
pub(crate) struct Wide {
    /// `None` once it has outgrown 128 bits too.
    exact: Option<i128>,
    pub low_bits: i64,
}

impl Wide {
    #[allow(clippy::cast_possible_truncation, reason = "only the low bits are wanted")]
    fn new(exact: i128) -> Self {
        Self { exact: Some(exact), low_bits: exact as i64 }
    }

    /// Any integer, wide or not.
    pub(crate) fn of(value: &Value) -> Option<Self> {
        match value {
            Value::Integer(integer) => Some(Self::new((*integer).into())),
            _ => value.as_userdata()?.borrow::<Self>().ok().map(|wide| *wide),
        }
    }

    pub(crate) fn exact(self) -> mlua::Result<i128> {
        self.exact.ok_or_else(|| {
            bad_value("an integer has overflowed 128 bits; compute with decimal(x), or keep its low bits with `& -1`")
        })
    }

    /// An ordinary Lua integer if it fits one.
    fn narrowed(self, lua: &Lua) -> mlua::Result<Value> {
        if self.exact == Some(self.low_bits.into()) {
            Ok(Value::Integer(self.low_bits))
        } else {
            self.into_lua(lua)
        }
    }

    fn combine(
        self,
        other: Self,
        exact: fn(i128, i128) -> Option<i128>,
        wrapping: fn(i64, i64) -> i64,
    ) -> Self {
        Self {
            exact: self.exact.zip(other.exact).and_then(|(left, right)| exact(left, right)),
            low_bits: wrapping(self.low_bits, other.low_bits),
        }
    }
}

/// `operator` is as a script writes it.
pub(crate) fn arithmetic(lua: &Lua, operator: &str, left: &Value, right: &Value) -> mlua::Result<Value> {
    let Some((a, b)) = Wide::of(left).zip(Wide::of(right)) else {
        return decimal::arithmetic(operator, left, right)?.into_lua(lua);
    };
    let result = match operator {
        "+" => a.combine(b, i128::checked_add, i64::wrapping_add),
        "-" => a.combine(b, i128::checked_sub, i64::wrapping_sub),
        "*" => a.combine(b, i128::checked_mul, i64::wrapping_mul),
        "%" if right.as_integer().is_some_and(|divisor| divisor > 0 && divisor.count_ones() == 1) => {
            Wide::new((a.low_bits & (b.low_bits - 1)).into())
        }
        // A hash function would mean the low bits, and a calculation the exact number.
        "%" if left.is_userdata() => {
            return Err(bad_value(
                "`%` is applied to an integer that has overflowed 64 bits; write `(x & -1) % n` for its low bits, \
                 as in a hash function, or `decimal(x) % n` for the exact number",
            ));
        }
        "%" | "//" => {
            let whole = decimal::arithmetic(operator, left, right)?.into_lua(lua)?;
            Wide::new(decimal::scaled(&whole, 0).map_err(bad_value)?)
        }
        _ => return decimal::arithmetic(operator, left, right)?.into_lua(lua),
    };
    result.narrowed(lua)
}

fn low_bits(value: &Value) -> mlua::Result<i64> {
    match Wide::of(value) {
        Some(integer) => Ok(integer.low_bits),
        None => Ok(Wide::new(decimal::scaled(value, 0).map_err(bad_value)?).low_bits),
    }
}

/// As in Lua, zeros come in at either end, and a negative count shifts the other way.
fn shift_left(bits: i64, count: i64) -> i64 {
    let places = u32::try_from(count.unsigned_abs()).unwrap_or(u32::MAX);
    let bits = bits.cast_unsigned();
    (if count < 0 { bits.unbounded_shr(places) } else { bits.unbounded_shl(places) }).cast_signed()
}

type BitOperation = fn(i64, i64) -> i64;

impl UserData for Wide {
    fn add_methods<M: UserDataMethods<Self>>(methods: &mut M) {
        for (name, operator) in decimal::OPERATORS {
            methods.add_meta_function(name, move |lua, (a, b): (Value, Value)| {
                arithmetic(lua, operator, &a, &b)
            });
        }
        let bit_operations: [(MetaMethod, BitOperation); 6] = [
            (MetaMethod::BAnd, |a, b| a & b),
            (MetaMethod::BOr, |a, b| a | b),
            (MetaMethod::BXor, |a, b| a ^ b),
            (MetaMethod::BNot, |a, _| !a),
            (MetaMethod::Shl, shift_left),
            (MetaMethod::Shr, |a, b| shift_left(a, b.saturating_neg())),
        ];
        for (name, operation) in bit_operations {
            methods.add_meta_function(name, move |_, (a, b): (Value, Value)| {
                Ok(operation(low_bits(&a)?, low_bits(&b)?))
            });
        }
        methods.add_meta_function(MetaMethod::Unm, |lua, value: Value| {
            arithmetic(lua, "-", &Value::Integer(0), &value)
        });
        methods.add_meta_method(MetaMethod::ToString, |_, wide, ()| Ok(wide.exact()?.to_string()));
        methods.add_method("abs", |_, wide, ()| Ok(Decimal(BigDecimal::from(wide.exact()?).abs())));
        decimal::add_order_and_concatenation(methods);
    }
}
