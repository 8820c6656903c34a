//! The coordinator's certificate authority.

use std::path::Path;

use rcgen::{
    BasicConstraints, CertificateParams, CertificateSigningRequestParams, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose, PublicKeyData,
};
use rowferry_job::read_text;
use rowferry_types::{AgentName, Code, OrFault, Result, fault, random_hex};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use time::{Duration, OffsetDateTime};

use crate::credentials::write_private;
use crate::peer::{ADMIN_ROLE, AGENT_ROLE};
use crate::{Credentials, Fingerprint};

/// The name in the coordinator's certificate. The authority signs one server, so its address may change.
pub const SERVER_NAME: &str = "coordinator.rowferry.internal";

const AUTHORITY_LIFETIME: Duration = Duration::days(30 * 365);
const LIFETIME: Duration = Duration::days(10 * 365);
/// Unattended hosts have wrong clocks.
const BACKDATING: Duration = Duration::days(365);

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    certificate: String,
    fingerprint: Fingerprint,
}

impl Authority {
    /// Opens the PEM file with the authority's certificate and key, making it on first use.
    pub fn open(file: &Path) -> Result<Self> {
        if !file.exists() {
            write_private(file, &Self::create().or_fault(Code::Internal, "make the certificate authority")?)?;
        }
        let text = read_text(file)?;
        let read = || {
            let (certificate, key) = text.split_at(text.find("-----BEGIN PRIVATE KEY")?);
            let der = CertificateDer::from_pem_slice(certificate.as_bytes()).ok()?;
            let issuer = Issuer::from_ca_cert_der(&der, KeyPair::from_pem(key).ok()?).ok()?;
            Some(Self { issuer, certificate: certificate.to_owned(), fingerprint: Fingerprint::of(der) })
        };
        read().ok_or_else(|| fault!(BadConfig, "{} is damaged; restore it from a backup", file.display()))
    }

    fn create() -> Result<String, rcgen::Error> {
        let mut params = params("authority", &format!("rowferry {}", random_hex::<6>()), AUTHORITY_LIFETIME);
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let key = KeyPair::generate()?;
        Ok(params.self_signed(&key)?.pem() + &key.serialize_pem())
    }

    /// The authority's own certificate, in PEM.
    pub fn certificate(&self) -> &str {
        &self.certificate
    }

    pub fn fingerprint(&self) -> &Fingerprint {
        &self.fingerprint
    }

    /// The chain ends with the authority, which a joining agent knows only by its fingerprint.
    pub fn issue_server(&self) -> Result<Credentials> {
        let mut params = leaf("coordinator", SERVER_NAME, ExtendedKeyUsagePurpose::ServerAuth);
        params.subject_alt_names = CertificateParams::new([SERVER_NAME.to_owned()])
            .or_fault(Code::Internal, "name the server")?
            .subject_alt_names;
        let mut credentials = self.issue(&params)?;
        credentials.certificate.push_str(&self.certificate);
        Ok(credentials)
    }

    pub fn issue_admin(&self) -> Result<Credentials> {
        self.issue(&leaf(ADMIN_ROLE, "admin", ExtendedKeyUsagePurpose::ClientAuth))
    }

    /// Certifies the key in a PEM request as this agent's.
    pub fn certify_agent(&self, name: &AgentName, request: &str) -> Result<String> {
        let params = leaf(AGENT_ROLE, name.as_str(), ExtendedKeyUsagePurpose::ClientAuth);
        self.sign(&params, &read_request(request)?.public_key)
    }

    /// The fingerprint of the key in a PEM request, as [`crate::Peer`] will give it.
    pub fn requested_key(request: &str) -> Result<Fingerprint> {
        Ok(Fingerprint::of(read_request(request)?.public_key.subject_public_key_info()))
    }

    fn issue(&self, params: &CertificateParams) -> Result<Credentials> {
        let key = KeyPair::generate().or_fault(Code::Internal, "make a key")?;
        Ok(Credentials::new(self.certificate.clone(), self.sign(params, &key)?, key.serialize_pem()))
    }

    fn sign(&self, params: &CertificateParams, key: &impl PublicKeyData) -> Result<String> {
        Ok(params.signed_by(key, &self.issuer).or_fault(Code::Internal, "sign a certificate")?.pem())
    }
}

fn read_request(pem: &str) -> Result<CertificateSigningRequestParams> {
    CertificateSigningRequestParams::from_pem(pem).or_fault(Code::BadUsage, "read the certificate request")
}

fn params(role: &str, name: &str, lifetime: Duration) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::OrganizationalUnitName, role);
    params.distinguished_name.push(DnType::CommonName, name);
    params.not_before = OffsetDateTime::now_utc() - BACKDATING;
    params.not_after = OffsetDateTime::now_utc() + lifetime;
    params
}

fn leaf(role: &str, name: &str, purpose: ExtendedKeyUsagePurpose) -> CertificateParams {
    let mut params = params(role, name, LIFETIME);
    params.is_ca = IsCa::ExplicitNoCa;
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.extended_key_usages = vec![purpose];
    params.use_authority_key_identifier_extension = true;
    params
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Peer;

    #[test]
    fn a_request_cannot_choose_its_name_or_role() {
        let folder = tempfile::tempdir().unwrap();
        let authority = Authority::open(&folder.path().join("authority.pem")).unwrap();
        let mut wish = params(ADMIN_ROLE, "admin", LIFETIME);
        wish.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let request = wish.serialize_request(&KeyPair::generate().unwrap()).unwrap().pem().unwrap();

        let name: AgentName = "ship-7".parse().unwrap();
        let certificate = authority.certify_agent(&name, &request).unwrap();

        let peer = Peer::from_certificate(&CertificateDer::from_pem_slice(certificate.as_bytes()).unwrap());
        assert_eq!(peer, Ok(Peer::Agent { name, key: Authority::requested_key(&request).unwrap() }));
    }
}
