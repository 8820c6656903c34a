//! Keys and certificates for mutual TLS, and the files in which agents and clients keep them.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use rcgen::{CertificateParams, KeyPair};
use rowferry_core::{AgentName, Code, Fault, OrFault, Result, fault};
use rowferry_job::{read_settings, read_text};
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};
use x509_parser::pem::parse_x509_pem;
use x509_parser::time::ASN1Time;

use crate::fingerprint::Fingerprint;
use crate::peer::Peer;

const PROFILE_VERSION: u32 = 1;

/// All that one end of a link needs for TLS. Each part is in PEM.
#[derive(Clone, Debug)]
pub struct Credentials {
    /// The certificate of the coordinator's authority, against which the other end is checked.
    pub authority: String,
    /// The holder's own certificate.
    pub certificate: String,
    /// The holder's private key, which `Debug` does not show.
    key: SecretString,
}

impl Credentials {
    pub(crate) fn new(authority: String, certificate: String, key: String) -> Self {
        Self { authority, certificate, key: key.into() }
    }

    /// Whether the holder's certificate has expired, by this host's clock. An unreadable certificate counts as not
    /// expired, and is left for TLS to refuse.
    pub fn has_expired(&self) -> bool {
        let Ok((_, pem)) = parse_x509_pem(self.certificate.as_bytes()) else { return false };
        pem.parse_x509().is_ok_and(|certificate| certificate.validity().not_after < ASN1Time::now())
    }

    pub fn authority_fingerprint(&self) -> Result<Fingerprint> {
        let (_, pem) = parse_x509_pem(self.authority.as_bytes())
            .or_fault(Code::BadConfig, "read the authority's certificate")?;
        Ok(Fingerprint::of(pem.contents))
    }

    /// Returns the name in the holder's certificate, if that is an agent's.
    pub fn agent_name(&self) -> Option<AgentName> {
        let (_, pem) = parse_x509_pem(self.certificate.as_bytes()).ok()?;
        match Peer::from_certificate(&pem.contents).ok()? {
            Peer::Agent { name, .. } => Some(name),
            Peer::Admin => None,
        }
    }

    /// Exposes the private key.
    pub fn key_pem(&self) -> &str {
        self.key.expose_secret()
    }
}

/// A coordinator's address with credentials for it: a client's `admin.yaml`, or an agent's `identity.yaml`.
#[derive(Clone, Debug)]
pub struct Profile {
    pub coordinator: String,
    pub credentials: Credentials,
    /// For an agent, the hash of the invite, the one-time token that it joined with, so that the same `--join` at a
    /// later start does nothing.
    pub invite: Option<Fingerprint>,
}

/// A [`Profile`] as it is stored in YAML.
#[derive(Serialize, Deserialize)]
struct ProfileFile {
    version: u32,
    coordinator: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    invite: Option<Fingerprint>,
    authority: String,
    certificate: String,
    key: String,
}

impl Profile {
    pub fn read(path: &Path) -> Result<Self> {
        let file: ProfileFile = read_settings(path)?;
        if file.version != PROFILE_VERSION {
            return Err(fault!(BadConfig, "{} was written by a newer rowferry", path.display())
                .with_hint("upgrade this one"));
        }
        let credentials = Credentials::new(file.authority, file.certificate, file.key);
        Ok(Self { coordinator: file.coordinator, credentials, invite: file.invite })
    }

    /// Writes the profile to a file that only its owner can read.
    pub fn write(&self, path: &Path) -> Result<()> {
        let file = ProfileFile {
            version: PROFILE_VERSION,
            coordinator: self.coordinator.clone(),
            invite: self.invite.clone(),
            authority: self.credentials.authority.clone(),
            certificate: self.credentials.certificate.clone(),
            key: self.credentials.key_pem().to_owned(),
        };
        let yaml = serde_saphyr::to_string(&file).or_fault(Code::Internal, "write a profile")?;
        write_private(path, &yaml)
    }
}

/// The private key of an agent that is joining, and that has no certificate yet.
pub struct AgentKey(KeyPair);

impl AgentKey {
    /// Reads the key from its file, and makes it on first use. The key is stored before it is used: if the answer to a
    /// join is lost, only the same key can ask again.
    pub fn open(path: &Path) -> Result<Self> {
        if !path.exists() {
            let key = KeyPair::generate().or_fault(Code::Internal, "make a key")?;
            write_private(path, &key.serialize_pem())?;
        }
        match KeyPair::from_pem(&read_text(path)?) {
            Ok(key) => Ok(Self(key)),
            Err(_) => {
                Err(fault!(BadConfig, "{} is damaged", path.display()).with_hint("delete it and join again"))
            }
        }
    }

    /// Returns a certificate signing request (PKCS #10) for the key, in PEM.
    pub fn request(&self) -> Result<String> {
        let request =
            CertificateParams::default().serialize_request(&self.0).and_then(|request| request.pem());
        request.or_fault(Code::Internal, "make a certificate request")
    }

    /// Joins the key with the certificates that the coordinator has answered the request with.
    pub fn certified(&self, authority: String, certificate: String) -> Credentials {
        Credentials::new(authority, certificate, self.0.serialize_pem())
    }
}

/// Writes a file that only its owner can read. The file is durable afterwards, and a crash leaves it whole or absent.
pub(crate) fn write_private(path: &Path, text: &str) -> Result<()> {
    replace_atomically(path, text)
        .map_err(|error| Fault::io(format_args!("write {}", path.display()), &error))
}

/// Writes and syncs a temporary file beside `path`, and renames it into place.
fn replace_atomically(path: &Path, text: &str) -> std::io::Result<()> {
    let path = std::path::absolute(path)?;
    let folder = path.parent().unwrap_or(Path::new("/"));
    // A temporary file has mode 600, and keeps it when it is renamed.
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(text.as_bytes())?;
    file.as_file().sync_all()?;
    file.persist(&path)?;
    // Syncing the folder makes the rename durable.
    File::open(folder)?.sync_all()
}
