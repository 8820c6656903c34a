//! Lists in pages. A page's token is the key of its last item.

use rowferry_types::{Result, fault};

const USUAL: u32 = 50;
const LARGEST: u32 = 1000;

pub(super) fn size(asked: u32) -> u32 {
    if asked == 0 { USUAL } else { asked.min(LARGEST) }
}

/// One page of `items`, which are in the order of their keys, and the next one's token.
pub(super) fn by_name<T>(
    mut items: Vec<T>,
    asked: u32,
    token: &str,
    key: impl Fn(&T) -> String,
) -> (Vec<T>, String) {
    items.retain(|item| key(item).as_str() > token);
    cut(items, asked, key)
}

/// The same for what `fetch` gives below a sequence number, newest first and up to a limit.
pub(super) fn newest_first<T>(
    asked: u32,
    token: &str,
    fetch: impl FnOnce(i64, u32) -> Result<Vec<(i64, T)>>,
) -> Result<(Vec<T>, String)> {
    let before = match token {
        "" => i64::MAX,
        token => token
            .parse()
            .map_err(|_| fault!(BadUsage, "not a page token; send the one from the page before"))?,
    };
    let (items, next) = cut(fetch(before, size(asked) + 1)?, asked, |(sequence, _)| sequence.to_string());
    Ok((items.into_iter().map(|(_, item)| item).collect(), next))
}

fn cut<T>(mut items: Vec<T>, asked: u32, key: impl Fn(&T) -> String) -> (Vec<T>, String) {
    let has_more = items.len() > size(asked) as usize;
    items.truncate(size(asked) as usize);
    let next = items.last().filter(|_| has_more).map(key).unwrap_or_default();
    (items, next)
}
