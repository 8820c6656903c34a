//! The secrets that are derived from a connection's `mask_key`: one hashes values, and one encrypts what a cursor
//! remembers of files.
//!
//! Targets store the hashes, and users join them across sites and years, so the method must never change.

use aws_lc_rs::aead::{AES_256_GCM_SIV, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use rowferry_core::{Code, OrFault, Result, fault};
use secrecy::{ExposeSecret, SecretString};

/// A hash has 128 bits, which is enough for any number of keys never to collide.
const HASH_BYTES: usize = 16;

pub(super) struct MaskKey {
    for_values: [u8; blake3::KEY_LEN],
    for_positions: LessSafeKey,
    id: String,
}

impl MaskKey {
    pub(super) fn derive(secret: &SecretString) -> Result<Self> {
        let secret = secret.expose_secret().as_bytes();
        if secret.is_empty() {
            return Err(fault!(BadConfig, "`mask_key` is empty").with_hint("set it to a long random secret"));
        }
        let cipher_key = blake3::derive_key("rowferry mask_key positions", secret);
        let cipher = UnboundKey::new(&AES_256_GCM_SIV, &cipher_key).or_fault(Code::Internal, "make a key")?;
        Ok(Self {
            for_values: blake3::derive_key("rowferry mask_key values", secret),
            for_positions: LessSafeKey::new(cipher),
            id: hex::encode(&blake3::derive_key("rowferry mask_key id", secret)[..8]),
        })
    }

    /// Tells this key from others, and may be shown.
    pub(super) fn id(&self) -> &str {
        &self.id
    }

    pub(super) fn hash(&self, text: &str) -> String {
        hex::encode(&blake3::keyed_hash(&self.for_values, text.as_bytes()).as_bytes()[..HASH_BYTES])
    }

    /// Encrypts bytes into hexadecimal digits. The same bytes give the same digits, so that a cursor can see that
    /// nothing has changed. AES-GCM-SIV is made for such a fixed nonce.
    pub(super) fn encrypt(&self, mut bytes: Vec<u8>) -> Result<String> {
        self.for_positions
            .seal_in_place_append_tag(fixed_nonce(), Aad::empty(), &mut bytes)
            .or_fault(Code::Internal, "encrypt a position")?;
        Ok(hex::encode(bytes))
    }

    /// Returns `None` if the digits were not encrypted with this key.
    pub(super) fn decrypt(&self, digits: &str) -> Option<Vec<u8>> {
        let mut bytes = hex::decode(digits).ok()?;
        Some(self.for_positions.open_in_place(fixed_nonce(), Aad::empty(), &mut bytes).ok()?.to_vec())
    }
}

fn fixed_nonce() -> Nonce {
    Nonce::assume_unique_for_key([0; NONCE_LEN])
}
