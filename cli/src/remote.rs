//! Connects a command to a coordinator in another process.
//!
//! A *profile* is a file such as `admin.yaml`, with the coordinator's address and a client certificate.

use std::path::PathBuf;

use rowferry_core::{Result, fault};
use rowferry_identity::Profile;
use rowferry_proto::{Client, Proxy};

/// The options `--profile`, `--token`, `--coordinator` and `--proxy`, which say how to reach a coordinator.
pub(crate) struct Remote {
    pub profile: Option<PathBuf>,
    pub token: Option<String>,
    /// This address replaces the one that the token or the profile holds.
    pub address: Option<String>,
    pub proxy: Option<String>,
}

impl Remote {
    pub(crate) fn has_credentials(&self) -> bool {
        self.token.is_some() || self.profile.is_some()
    }

    /// Connects with the token if there is one, and else with the profile.
    pub(crate) async fn connect(&self) -> Result<Client> {
        let proxy = Proxy::choose(self.proxy.as_deref())?;
        if let Some(token) = &self.token {
            return Client::with_token(token, self.address.as_deref(), proxy).await;
        }
        let Some(path) = &self.profile else {
            return Err(fault!(BadUsage, "this command needs a coordinator").with_hint(
                "set ROWFERRY_TOKEN, or pass --profile or set ROWFERRY_PROFILE to admin.yaml in its data folder",
            ));
        };
        if matches!(path.try_exists(), Ok(false)) {
            return Err(fault!(NotFound, "the profile {} does not exist", path.display()).with_hint(
                "a coordinator writes it when it has started, so wait for that, or check the path",
            ));
        }
        let mut profile = Profile::read(path)?;
        if let Some(address) = &self.address {
            profile.coordinator = address.clone();
        }
        Client::connect(&profile, proxy).await
    }
}
