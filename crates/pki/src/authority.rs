use jiff::{SignedDuration, Timestamp};
use rcgen::{
    BasicConstraints, CertificateParams, CertificateSigningRequestParams, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, IsCa, Issuer, KeyUsagePurpose, PublicKeyData, SerialNumber,
};
use time::OffsetDateTime;

use crate::{Certificate, Error, KeyPair, Leaf, SigningKey, groups, random, to_pem};

const AUTHORITY_LIFETIME: SignedDuration = SignedDuration::from_hours(10 * 365 * 24);
/// Certificates start this long ago, for clocks that run behind.
const BACKDATE: SignedDuration = SignedDuration::from_mins(5);

/// A CA whose certificate and key are known to belong together.
pub struct Authority {
    pair: KeyPair,
    certificate: Certificate,
    issuer: Issuer<'static, groups::Signer>,
}

impl Authority {
    pub fn generate(common_name: &str, now: Timestamp) -> Result<Self, Error> {
        let key = SigningKey::generate()?;
        let mut params = params(common_name, now, now + AUTHORITY_LIFETIME)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature, KeyUsagePurpose::KeyCertSign];
        Self::load(KeyPair { public: params.self_signed(&key.0)?.pem(), private: key.private_pem() }, now)
    }

    /// Of a chain, it keeps the first certificate.
    pub fn load(pair: KeyPair, now: Timestamp) -> Result<Self, Error> {
        let certificate = Certificate::parse(&pair.public)?;
        let key = SigningKey::parse(&pair.private)?;
        if !certificate.belongs_to(&key) {
            return Err(Error::KeyMismatch);
        }
        if !certificate.is_authority {
            return Err(Error::NotAuthority);
        }
        if certificate.not_after <= now {
            return Err(Error::Expired(certificate.not_after));
        }
        let pair = KeyPair { public: to_pem(&certificate.der), ..pair };
        let issuer = Issuer::from_ca_cert_der(&certificate.der.as_slice().into(), groups::Signer(key.0))?;
        Ok(Self { pair, certificate, issuer })
    }

    /// For a CA that somebody else made: checks that what it issues can be verified.
    pub fn try_out(&self, now: Timestamp) -> Result<(), Error> {
        let trial = self.issue(&Leaf::client("trial", None), BACKDATE, now)?;
        if Certificate::parse(&trial.public)?.is_signed_by(&self.certificate) { Ok(()) } else { Err(Error::Unusable) }
    }

    /// A certificate for the CA `next`, by which those who trust only this one accept what `next` issues.
    pub fn cross_sign(&self, next: &KeyPair, now: Timestamp) -> Result<String, Error> {
        let mut params = params("", now, self.certificate.not_after)?;
        params.distinguished_name = Certificate::parse(&next.public)?.subject();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature, KeyUsagePurpose::KeyCertSign];
        Ok(to_pem(params.signed_by(&SigningKey::parse(&next.private)?.0, &self.issuer)?.der()))
    }

    /// A client certificate for the key of a signing request, which lasts as long as the CA. Of all that the request asks
    /// for, only its key counts.
    pub fn certify(&self, request: &str, user: &str, now: Timestamp) -> Result<Certificate, Error> {
        let mut params = params(user, now, self.certificate.not_after)?;
        params.is_ca = IsCa::ExplicitNoCa;
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        Certificate::parse(&params.signed_by(&requested_key(request)?, &self.issuer)?.pem())
    }

    pub fn pair(&self) -> &KeyPair {
        &self.pair
    }

    pub fn certificate(&self) -> &Certificate {
        &self.certificate
    }

    /// `existing` if it is what is wanted and not yet due for renewal, else a new one; and when that will be due.
    pub fn ensure(
        &self,
        leaf: &Leaf,
        existing: Option<KeyPair>,
        lifetime: SignedDuration,
        now: Timestamp,
    ) -> Result<(KeyPair, Timestamp), Error> {
        let kept = existing.and_then(|pair| {
            let certificate = Certificate::parse(&pair.public).ok()?;
            let key = SigningKey::parse(&pair.private).ok()?;
            let sound = leaf.describes(&certificate)
                && certificate.belongs_to(&key)
                && certificate.is_signed_by(&self.certificate);
            let due = self.renewal_time(&certificate, lifetime);
            (sound && now < due).then_some((pair, due))
        });
        if let Some(kept) = kept {
            return Ok(kept);
        }
        let pair = self.issue(leaf, lifetime, now)?;
        let due = self.renewal_time(&Certificate::parse(&pair.public)?, lifetime);
        Ok((pair, due))
    }

    /// When a third of its life is left, or of `lifetime` if that has been shortened since.
    fn renewal_time(&self, leaf: &Certificate, lifetime: SignedDuration) -> Timestamp {
        let issued = leaf.not_before + BACKDATE;
        let life = leaf.not_after.duration_since(issued);
        // Renewing cannot help a leaf that ends with its CA.
        if leaf.not_after == self.certificate.not_after && life <= lifetime {
            return leaf.not_after;
        }
        issued + life.min(lifetime) * 2 / 3
    }

    /// A new key and certificate, which does not outlive the CA.
    pub fn issue(&self, leaf: &Leaf, lifetime: SignedDuration, now: Timestamp) -> Result<KeyPair, Error> {
        let key = SigningKey::generate()?;
        Ok(KeyPair { public: self.sign(leaf, &key.0, lifetime, now)?, private: key.private_pem() })
    }

    /// The same for the key of a signing request. Of all that the request asks for, only its key counts.
    pub fn issue_for(
        &self,
        request: &str,
        leaf: &Leaf,
        lifetime: SignedDuration,
        now: Timestamp,
    ) -> Result<Certificate, Error> {
        Certificate::parse(&self.sign(leaf, &requested_key(request)?, lifetime, now)?)
    }

    fn sign(
        &self,
        leaf: &Leaf,
        key: &impl PublicKeyData,
        lifetime: SignedDuration,
        now: Timestamp,
    ) -> Result<String, Error> {
        let end = now.checked_add(lifetime).unwrap_or(Timestamp::MAX).min(self.certificate.not_after);
        let mut params = params(&leaf.common_name, now, end)?;
        params.subject_alt_names =
            CertificateParams::new(leaf.names.iter().cloned().collect::<Vec<_>>())?.subject_alt_names;
        if leaf.groups.len() > groups::MOST_GROUPS.into() {
            return Err(Error::TooManyGroups);
        }
        for (index, group) in (0..).zip(&leaf.groups) {
            params.distinguished_name.push(groups::stand_in(index), group.as_str());
        }
        params.is_ca = IsCa::ExplicitNoCa;
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages.extend(leaf.serves().then_some(ExtendedKeyUsagePurpose::ServerAuth));
        params.extended_key_usages.extend(leaf.is_client().then_some(ExtendedKeyUsagePurpose::ClientAuth));
        Ok(to_pem(&groups::with_organizations(params.signed_by(key, &self.issuer)?.der())))
    }
}

fn requested_key(request: &str) -> Result<rcgen::PublicKey, Error> {
    let parsed = CertificateSigningRequestParams::from_pem(request);
    parsed.map(|it| it.public_key).map_err(|why| Error::ParseRequest(why.to_string()))
}

fn params(common_name: &str, now: Timestamp, end: Timestamp) -> Result<CertificateParams, Error> {
    let time = |time: Timestamp| OffsetDateTime::UNIX_EPOCH + time::Duration::seconds(time.as_second());
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.serial_number = Some(SerialNumber::from_slice(&random::<16>()?));
    params.not_before = time(now - BACKDATE);
    params.not_after = time(end);
    Ok(params)
}
