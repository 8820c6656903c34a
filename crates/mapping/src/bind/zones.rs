//! Time zones, with PostgreSQL's choice for a local time that occurs twice or never.

use chrono::{Datelike, NaiveDateTime, Offset, TimeDelta, TimeZone};
use chrono_tz::Tz;

/// The zone tables end with this year. PostgreSQL keeps applying the last rules.
const LAST_YEAR: i32 = 2099;

#[derive(Clone, Copy)]
pub(crate) enum Zone {
    /// Seconds east of UTC.
    Offset(i64),
    Region(Tz),
}

impl Zone {
    /// UTC or a region. PostgreSQL reads `CET` as a fixed offset and `+02` as west of Greenwich, which few users mean.
    pub(crate) fn named(name: &str) -> Option<Self> {
        if name.eq_ignore_ascii_case("UTC") || name.eq_ignore_ascii_case("GMT") {
            return Some(Self::Offset(0));
        }
        name.parse().ok().filter(|_| name.contains('/')).map(Self::Region)
    }

    fn offset_at(self, utc: NaiveDateTime) -> Option<TimeDelta> {
        let seconds = match self {
            Self::Offset(seconds) => seconds,
            Self::Region(region) => {
                region.offset_from_utc_datetime(&within_tables(utc)?).fix().local_minus_utc().into()
            }
        };
        Some(TimeDelta::seconds(seconds))
    }

    pub(crate) fn to_local(self, utc: NaiveDateTime) -> Option<NaiveDateTime> {
        utc.checked_add_signed(self.offset_at(utc)?)
    }

    /// Around a change of the clocks, the new offset holds for every local time that it can produce.
    pub(crate) fn to_utc(self, local: NaiveDateTime) -> Option<NaiveDateTime> {
        let day = TimeDelta::days(1);
        let later = self.offset_at(local.checked_add_signed(day)?)?;
        let by_later = local.checked_sub_signed(later)?;
        if self.offset_at(by_later)? == later {
            return Some(by_later);
        }
        local.checked_sub_signed(self.offset_at(local.checked_sub_signed(day)?)?)
    }
}

/// The same day and weekday in a year that the tables cover.
fn within_tables(moment: NaiveDateTime) -> Option<NaiveDateTime> {
    if moment.year() <= LAST_YEAR {
        return Some(moment);
    }
    let mut candidates = (LAST_YEAR - 28..=LAST_YEAR).filter_map(|year| moment.with_year(year));
    candidates.find(|other| other.weekday() == moment.weekday())
}
