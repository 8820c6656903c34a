//! What `scripts/fuzz` runs.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

use crate::Invite;

/// Reads any bytes as a token and as a token's contents, and says whether one was taken. That must come back when it
/// is written, and never pass for a token of the other kind.
pub fn invite(input: &[u8]) -> bool {
    let fields = |invite: Invite| (invite.coordinator, invite.authority, invite.secret);
    let (contents, mut is_taken) = (URL_SAFE_NO_PAD.encode(input), false);
    for token in
        [String::from_utf8_lossy(input).into(), format!("rf1_{contents}"), format!("rfc1_{contents}")]
    {
        let (agent, client) = (Invite::from_token(&token), Invite::from_client_token(&token));
        assert!(agent.is_err() || client.is_err());
        let Ok(invite) = agent.or(client) else { continue };
        let agent = invite.token().and_then(|token| Invite::from_token(&token));
        let client = invite.client_token().and_then(|token| Invite::from_client_token(&token));
        let expected = Some(fields(invite));
        assert_eq!(agent.ok().map(fields), expected);
        assert_eq!(client.ok().map(fields), expected);
        is_taken = true;
    }
    is_taken
}

#[cfg(test)]
mod tests {
    /// A seed whose name starts with `bad-` must be refused, and any other taken.
    #[test]
    fn invite() {
        let seeds = concat!(env!("CARGO_MANIFEST_DIR"), "/../../fuzz/seeds/invite");
        for file in std::fs::read_dir(seeds).unwrap().map(Result::unwrap) {
            let (name, seed) = (file.file_name().into_string().unwrap(), std::fs::read(file.path()).unwrap());
            assert_eq!(super::invite(&seed), !name.starts_with("bad-"), "{name}");
            for place in 0..seed.len() {
                let mut damaged = seed.clone();
                damaged[place] ^= 1 << (place % 8);
                super::invite(&damaged);
                super::invite(&seed[..place]);
            }
        }
    }
}
