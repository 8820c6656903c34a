//! `sslmode` and its files, with libpq's meanings.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use percent_encoding::percent_decode_str;
use rowferry_types::{Code, OrFault, Result, fault, suggest};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, aws_lc_rs, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use tokio_postgres::config::SslMode;
use tokio_postgres_rustls::MakeRustlsConnect;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Mode {
    Disable,
    #[default]
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

const MODES: [(&str, Mode); 6] = [
    ("disable", Mode::Disable),
    ("allow", Mode::Prefer),
    ("prefer", Mode::Prefer),
    ("require", Mode::Require),
    ("verify-ca", Mode::VerifyCa),
    ("verify-full", Mode::VerifyFull),
];

#[derive(Default)]
pub(super) struct Tls {
    mode: Mode,
    /// Without it, the system's authorities are trusted.
    root: Option<PathBuf>,
    certificate: Option<PathBuf>,
    key: Option<PathBuf>,
}

impl Tls {
    /// Takes the TLS parameters out of a URL, since the driver knows only some of them.
    pub(super) fn split_from(url: &str, base: &Path) -> Result<(String, Self)> {
        let mut tls = Self::default();
        let Some((address, query)) = url.rsplit_once('?').filter(|(_, query)| query.contains('=')) else {
            return Ok((url.to_owned(), tls));
        };
        let (mut kept, mut system_roots) = (Vec::new(), false);
        for parameter in query.split('&') {
            let (key, value) = parameter.split_once('=').unwrap_or((parameter, ""));
            let value = percent_decode_str(value).decode_utf8_lossy();
            match key {
                "sslmode" => {
                    let known = MODES.iter().find(|(name, _)| *name == value);
                    let unknown = || {
                        fault!(BadConfig, "unknown `sslmode`; {}", suggest(&value, MODES.map(|mode| mode.0)))
                    };
                    tls.mode = known.ok_or_else(unknown)?.1;
                }
                "sslrootcert" if value == "system" => system_roots = true,
                "sslrootcert" => tls.root = Some(base.join(&*value)),
                "sslcert" => tls.certificate = Some(base.join(&*value)),
                "sslkey" => tls.key = Some(base.join(&*value)),
                _ => kept.push(parameter),
            }
        }
        if system_roots {
            // Anyone can get a certificate from a public authority, so the name must match too.
            tls.mode = Mode::VerifyFull;
        } else if tls.mode == Mode::Require && tls.root.is_some() {
            tls.mode = Mode::VerifyCa;
        } else if tls.mode == Mode::VerifyCa && tls.root.is_none() {
            return Err(fault!(
                BadConfig,
                "sslmode=verify-ca needs the authority's certificate; add sslrootcert=FILE to the URL"
            ));
        }
        Ok((if kept.is_empty() { address.to_owned() } else { format!("{address}?{}", kept.join("&")) }, tls))
    }

    pub(super) fn negotiation(&self) -> SslMode {
        match self.mode {
            Mode::Disable => SslMode::Disable,
            Mode::Prefer => SslMode::Prefer,
            Mode::Require | Mode::VerifyCa | Mode::VerifyFull => SslMode::Require,
        }
    }

    pub(super) fn connector(&self) -> Result<MakeRustlsConnect> {
        let provider = Arc::new(aws_lc_rs::default_provider());
        let trusted = match &self.root {
            _ if self.mode < Mode::VerifyCa => Vec::new(),
            Some(file) => certificates(file)?,
            None => rustls_native_certs::load_native_certs().certs,
        };
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(trusted.iter().cloned());
        let verifier = Verifier {
            mode: self.mode,
            trusted,
            roots,
            algorithms: provider.signature_verification_algorithms,
        };
        let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let builder = builder
            .or_fault(Code::Internal, "set up TLS")?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        let config = match (&self.certificate, &self.key) {
            (None, None) => builder.with_no_client_auth(),
            (Some(certificate), Some(key)) => {
                let key = PrivateKeyDer::from_pem_file(key).map_err(|_| unreadable(key))?;
                builder
                    .with_client_auth_cert(certificates(certificate)?, key)
                    .or_fault(Code::BadConfig, "use sslcert and sslkey")?
            }
            _ => {
                return Err(fault!(
                    BadConfig,
                    "`sslcert` and `sslkey` go together; add the other to the URL"
                ));
            }
        };
        Ok(MakeRustlsConnect::new(config))
    }
}

fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let found = CertificateDer::pem_file_iter(file).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    found.ok().filter(|found| !found.is_empty()).ok_or_else(|| unreadable(file))
}

fn unreadable(file: &Path) -> rowferry_types::Fault {
    fault!(BadConfig, "cannot read {} as PEM; check the path and its permissions", file.display())
}

#[derive(Debug)]
struct Verifier {
    mode: Mode,
    trusted: Vec<CertificateDer<'static>>,
    roots: RootCertStore,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        // A self-signed server certificate may be given as its own authority.
        if self.mode >= Mode::VerifyCa && !self.trusted.contains(leaf) {
            let leaf = ParsedCertificate::try_from(leaf)?;
            verify_server_cert_signed_by_trust_anchor(&leaf, &self.roots, chain, now, self.algorithms.all)?;
        }
        if self.mode == Mode::VerifyFull {
            verify_server_name(&ParsedCertificate::try_from(leaf)?, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.check(|| verify_tls12_signature(message, certificate, signature, &self.algorithms))
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.check(|| verify_tls13_signature(message, certificate, signature, &self.algorithms))
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

impl Verifier {
    /// Where any certificate will do its signature proves nothing, and checking it would refuse the
    /// version 1 certificates that many servers have.
    fn check(
        &self,
        signature: impl FnOnce() -> Result<HandshakeSignatureValid, Error>,
    ) -> Result<HandshakeSignatureValid, Error> {
        if self.mode < Mode::VerifyCa { Ok(HandshakeSignatureValid::assertion()) } else { signature() }
    }
}
