//! The tokens that a user copies from the coordinator: an invite, with which an agent joins, and a client token, with
//! which a client calls.
//!
//! Both have the same contents, as JSON in base64. A prefix says which kind a token is, and the version of its format.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use rowferry_core::{Code, OrFault, Result, fault, random_hex};
use serde::{Deserialize, Serialize};

use crate::fingerprint::Fingerprint;

const INVITE_PREFIX: &str = "rf1_";
const CLIENT_PREFIX: &str = "rfc1_";

/// The contents of an invite or a client token. The type has no `Debug`, so that its secret cannot reach a log.
#[derive(Serialize, Deserialize)]
pub struct Invite {
    /// The address at which the coordinator is reached.
    pub coordinator: String,
    /// The fingerprint of the coordinator's certificate authority, by which the holder recognises the coordinator.
    pub authority: Fingerprint,
    /// The random text by which the coordinator recognises the holder.
    pub secret: String,
    /// Whether many agents can join with this invite, each under a name that it chooses.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_for_many: bool,
}

impl Invite {
    /// Makes the contents of a token, with a new secret.
    pub fn new(coordinator: &str, authority: &Fingerprint) -> Self {
        Self {
            coordinator: coordinator.to_owned(),
            authority: authority.clone(),
            secret: random_hex::<24>(),
            is_for_many: false,
        }
    }

    /// Returns the hash of the secret, which the coordinator stores in place of the secret itself.
    pub fn fingerprint(&self) -> Fingerprint {
        Fingerprint::of(&self.secret)
    }

    /// Encodes the contents as an agent's invite.
    pub fn token(&self) -> Result<String> {
        self.encode(INVITE_PREFIX)
    }

    /// Decodes an agent's invite, and refuses a client token.
    pub fn from_token(token: &str) -> Result<Self> {
        Self::decode(token, INVITE_PREFIX).ok_or_else(|| {
            fault!(BadUsage, "not a whole invite")
                .with_hint("copy all that `rowferry agents invite NAME` printed")
        })
    }

    /// Encodes the contents as a client token.
    pub fn client_token(&self) -> Result<String> {
        self.encode(CLIENT_PREFIX)
    }

    /// Decodes a client token, and refuses an agent's invite.
    pub fn from_client_token(token: &str) -> Result<Self> {
        Self::decode(token, CLIENT_PREFIX).ok_or_else(|| {
            fault!(AuthFailed, "not a whole client token")
                .with_hint("copy all that `rowferry tokens create NAME` printed")
        })
    }

    fn encode(&self, prefix: &str) -> Result<String> {
        let json = serde_json::to_vec(self).or_fault(Code::Internal, "write a token")?;
        Ok(format!("{prefix}{}", URL_SAFE_NO_PAD.encode(json)))
    }

    fn decode(token: &str, prefix: &str) -> Option<Self> {
        let base64 = token.trim().strip_prefix(prefix)?;
        let json = URL_SAFE_NO_PAD.decode(base64).ok()?;
        serde_json::from_slice(&json).ok()
    }
}
