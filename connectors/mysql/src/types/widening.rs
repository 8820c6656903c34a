//! Chooses a wider type for a target's column, in which each of its values stays the same.

use super::Declared;

/// The integer types, each with its bits.
const INTEGERS: [(&str, u32); 5] =
    [("tinyint", 8), ("smallint", 16), ("mediumint", 24), ("int", 32), ("bigint", 64)];
/// The most digits that a decimal has in all, and after its point.
const MOST_DIGITS: u32 = 65;
const GREATEST_SCALE: u32 = 30;

impl Declared {
    /// Returns a type that also holds the values of `wanted`, or `None` if this one needs or has no such type.
    pub(crate) fn widened(&self, wanted: &Self) -> Option<Self> {
        // The width of such a column decides how its values are shown.
        if self.zerofill {
            return None;
        }
        match (self.base, wanted.base) {
            ("time" | "datetime" | "timestamp", other) if self.base == other => {
                (wanted.size(0) > self.size(0)).then(|| Self::of(self.base, &wanted.sizes))
            }
            _ if self.bytes().is_some() => self.longer(wanted),
            _ => self.wider_number(wanted),
        }
    }

    fn of(base: &'static str, sizes: &[u32]) -> Self {
        Self { base, sizes: sizes.to_vec(), ..Self::default() }
    }

    fn size(&self, index: usize) -> u32 {
        self.sizes.get(index).copied().unwrap_or(0)
    }

    /// Returns the most bytes that a value of a text or binary type has. A character may take four.
    fn bytes(&self) -> Option<u64> {
        Some(match self.base {
            "char" | "varchar" => 4 * u64::from(self.size(0)),
            "varbinary" => self.size(0).into(),
            "tinytext" | "tinyblob" => (1 << 8) - 1,
            "text" | "blob" => (1 << 16) - 1,
            "mediumtext" | "mediumblob" => (1 << 24) - 1,
            "longtext" | "longblob" => (1 << 32) - 1,
            _ => return None,
        })
    }

    /// Returns a longer text or binary type. No type becomes CHAR, which drops trailing spaces.
    fn longer(&self, wanted: &Self) -> Option<Self> {
        if self.is_text() != wanted.is_text() || wanted.bytes()? <= self.bytes()? {
            return None;
        }
        Some(match wanted.base {
            // A limit in bytes may admit more characters than the wanted type does.
            _ if self.is_long() && !wanted.is_long() => {
                Self::of(if self.is_text() { "mediumtext" } else { "mediumblob" }, &[])
            }
            "char" if self.base != "char" => Self::of("varchar", &wanted.sizes),
            base => Self::of(base, &wanted.sizes),
        })
    }

    fn bits(&self) -> Option<u32> {
        INTEGERS.iter().find(|(base, _)| *base == self.base).map(|(_, bits)| *bits)
    }

    /// Returns the most digits that a value of an integer or decimal type has before and after the point.
    fn digits(&self) -> Option<(u32, u32)> {
        if self.base == "decimal" {
            return Some((self.size(0).checked_sub(self.size(1))?, self.size(1)));
        }
        let limit = 1u128 << (self.bits()? - u32::from(!self.unsigned));
        Some((limit.ilog10() + 1, 0))
    }

    fn wider_number(&self, wanted: &Self) -> Option<Self> {
        let unsigned = self.unsigned && wanted.unsigned;
        if let (Some(own_bits), Some(wanted_bits)) = (self.bits(), wanted.bits()) {
            // A signed type needs one more bit for the values of an unsigned one.
            let needed = |bits: u32, is_unsigned: bool| bits + u32::from(is_unsigned && !unsigned);
            let bits = needed(own_bits, self.unsigned).max(needed(wanted_bits, wanted.unsigned));
            if bits == own_bits {
                return None;
            } else if let Some((base, _)) = INTEGERS.iter().find(|(_, available)| *available >= bits) {
                return Some(Self { unsigned, ..Self::of(base, &[]) });
            }
        }
        let (own_whole, own_scale) = self.digits()?;
        let (whole, scale) = wanted.digits()?;
        // An integer type holds only some of the numbers with its greatest count of digits.
        let has_room = whole < own_whole || whole == own_whole && self.base == "decimal";
        if has_room && scale <= own_scale && unsigned == self.unsigned {
            return None;
        }
        let scale = scale.max(own_scale);
        let precision = whole.max(own_whole) + scale;
        let is_possible = precision <= MOST_DIGITS && scale <= GREATEST_SCALE;
        is_possible.then(|| Self { unsigned, ..Self::of("decimal", &[precision, scale]) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_type_is_never_narrowed() {
        for (column, wanted, expected) in [
            ("int(11)", "smallint", None),
            ("int(10) unsigned", "int", Some("bigint")),
            ("bigint(20) unsigned", "int", Some("decimal(20,0)")),
            ("int(11)", "decimal(6,2)", Some("decimal(12,2)")),
            ("decimal(10,2)", "decimal(9,1)", None),
            ("float", "double", None),
            ("varchar(10)", "char(20)", Some("varchar(20)")),
            ("varchar(300)", "tinytext", None),
            ("tinytext", "varchar(100)", Some("mediumtext")),
            ("datetime", "datetime(6)", Some("datetime(6)")),
            ("datetime", "timestamp(6)", None),
        ] {
            let widened = Declared::parse(column).unwrap().widened(&Declared::parse(wanted).unwrap());
            assert_eq!(widened.map(|wider| wider.to_string()).as_deref(), expected, "{column} for {wanted}");
        }
    }
}
