//! Finds the type that holds the values of two types, without changing any of them.

use super::sql_type::SqlType;

impl SqlType {
    /// Returns the narrowest number type that holds both the stored values of a column of this type and those of
    /// `input`. That is this type itself if it is wide enough, and `None` if there is no such type.
    pub fn widened_for(self, input: Self) -> Option<Self> {
        use SqlType::{BigInt, Double, Integer, Numeric, Real, SmallInt};
        match (self, input) {
            _ if self == input => Some(self),
            // `real` is not widened to `double`, in which a stored 0.1 would read as 0.10000000149011612.
            (Double, Real) => Some(Double),
            (SmallInt, Integer | BigInt) | (Integer, BigInt) => Some(input),
            (Numeric, Real | Double) => Some(Numeric),
            (Numeric, _) => input.digits().map(|_| Numeric),
            (_, Numeric | Real | Double) => self.digits().map(|_| Numeric),
            _ => {
                let (own_whole, own_scale) = self.digits()?;
                let (whole, scale) = input.digits()?;
                // An integer type holds only some of the numbers with its greatest count of digits.
                if whole < own_whole && scale <= own_scale {
                    return Some(self);
                }
                let scale = scale.max(own_scale);
                Some(Self::decimal(whole.max(own_whole) + scale, scale).unwrap_or(Numeric))
            }
        }
    }

    /// Returns the narrowest type for a new column that gets values of both types, if there is one.
    pub(crate) fn common_with(self, other: Self) -> Option<Self> {
        use SqlType::{BigInt, Binary, Boolean, Date, Double, Integer, Real, SmallInt, Text, Timestamp};
        match (self, other) {
            (SmallInt | Integer, Real | Double) | (Real | Double, SmallInt | Integer) => Some(Double),
            // Some engines have only a small integer for true and false.
            (Boolean, integer @ (SmallInt | Integer | BigInt))
            | (integer @ (SmallInt | Integer | BigInt), Boolean) => Some(integer),
            (Date, Timestamp) | (Timestamp, Date) => Some(Timestamp),
            (Text, any) | (any, Text) if any != Binary => Some(Text),
            _ => self.widened_for(other).or_else(|| other.widened_for(self)),
        }
    }

    /// Returns the most digits that a value has before and after the point, for an integer or a decimal.
    fn digits(self) -> Option<(i64, i64)> {
        match self {
            Self::SmallInt => Some((5, 0)),
            Self::Integer => Some((10, 0)),
            Self::BigInt => Some((19, 0)),
            Self::Decimal(precision, scale) => Some((i64::from(precision) - i64::from(scale), scale.into())),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_column_is_widened_only_where_no_value_changes() {
        for (column, input, expected) in [
            ("integer", "bigint", Some("bigint")),
            ("bigint", "smallint", Some("bigint")),
            ("bigint", "numeric(10)", Some("bigint")),
            ("integer", "numeric(10)", Some("numeric(10,0)")),
            ("integer", "numeric(5,2)", Some("numeric(12,2)")),
            ("numeric(10,2)", "numeric(6,4)", Some("numeric(12,4)")),
            ("numeric(38,0)", "numeric(6,4)", Some("numeric")),
            ("real", "double", None),
            ("double", "real", Some("double")),
            ("double", "bigint", None),
            ("integer", "text", None),
            ("timestamp", "timestamptz", None),
        ] {
            let widened = column.parse::<SqlType>().unwrap().widened_for(input.parse().unwrap());
            assert_eq!(widened.map(|name| name.to_string()).as_deref(), expected, "{column} for {input}");
        }
    }
}
