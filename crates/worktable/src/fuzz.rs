//! What `scripts/fuzz` runs.

use arrow::datatypes::Schema;

use crate::{Manifest, Part};

/// Reads any bytes as a manifest and as a table's columns, which no mutation of their base64 would get far into, and
/// says whether one was taken. A manifest must add up, and come back when it is written.
pub fn manifest(input: &[u8]) -> bool {
    let Ok(manifest) = Manifest::from_json(input) else {
        let part = Part::new(None, &Schema::empty(), Vec::new());
        return part.and_then(|part| Part { schema: input.to_vec(), ..part }.arrow_schema()).is_ok();
    };
    assert_eq!(manifest.rows(), manifest.segments().fold(0, |sum, segment| segment.rows.saturating_add(sum)));
    assert_eq!(manifest.to_json().and_then(|json| Manifest::from_json(&json)).ok().as_ref(), Some(&manifest));
    manifest.parts.iter().all(|part| part.arrow_schema().is_ok())
}

#[cfg(test)]
mod tests {
    /// A seed whose name starts with `bad-` must be refused, and any other taken.
    #[test]
    fn manifest() {
        let seeds = concat!(env!("CARGO_MANIFEST_DIR"), "/../../fuzz/seeds/manifest");
        for file in std::fs::read_dir(seeds).unwrap().map(Result::unwrap) {
            let (name, seed) = (file.file_name().into_string().unwrap(), std::fs::read(file.path()).unwrap());
            assert_eq!(super::manifest(&seed), !name.starts_with("bad-"), "{name}");
            for place in 0..seed.len() {
                let mut damaged = seed.clone();
                damaged[place] ^= 1 << (place % 8);
                super::manifest(&damaged);
                super::manifest(&seed[..place]);
            }
        }
    }
}
