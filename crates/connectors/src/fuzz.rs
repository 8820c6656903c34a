//! What `scripts/fuzz` runs. Each entry takes any bytes, panics if a decoder breaks one of its rules, and says whether
//! the decoder took them.

pub use crate::files::fuzz::csv;
pub use crate::mysql::fuzz::{binlog, jsonb, statement};
pub use crate::postgres::fuzz::{copy, numeric, pgoutput};

/// The parts of an input. Unlike a length, a separator stays right when a mutation adds or drops bytes.
pub(crate) fn pieces(input: &[u8]) -> Vec<&[u8]> {
    const SEPARATOR: &[u8] = b"\n--\n";
    let (mut pieces, mut start) = (Vec::new(), 0);
    for end in memchr::memmem::find_iter(input, SEPARATOR).chain([input.len()]) {
        pieces.push(&input[start..end]);
        start = end + SEPARATOR.len();
    }
    pieces
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    /// A seed whose name starts with `bad-` must be refused, and any other taken.
    fn replay(target: &str, entry: fn(&[u8]) -> bool) {
        let seeds = format!("{}/../../fuzz/seeds/{target}", env!("CARGO_MANIFEST_DIR"));
        for file in std::fs::read_dir(seeds).unwrap().map(Result::unwrap) {
            let (name, seed) = (file.file_name().into_string().unwrap(), std::fs::read(file.path()).unwrap());
            assert_eq!(entry(&seed), !name.starts_with("bad-"), "{name}");
            let mut random = StdRng::seed_from_u64(7);
            for _ in 0..100 {
                let mut damaged = seed.clone();
                damaged[random.random_range(0..seed.len())] = random.random();
                entry(&damaged);
                entry(&seed[..random.random_range(0..seed.len())]);
            }
        }
    }

    macro_rules! replayed {
        ($($target:ident),*) => {$(
            #[test]
            fn $target() {
                replay(stringify!($target), super::$target);
            }
        )*};
    }

    replayed!(binlog, copy, csv, jsonb, numeric, pgoutput, statement);
}
