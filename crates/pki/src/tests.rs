use aws_lc_rs::encoding::{AsDer, EcPrivateKeyRfc5915Der};
use aws_lc_rs::signature::{ECDSA_P256_SHA256_ASN1_SIGNING, EcdsaKeyPair};
use jiff::{SignedDuration, Timestamp};

use crate::*;

const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);
const LIFE: SignedDuration = SignedDuration::from_hours(90);

fn hours(count: i64) -> Timestamp {
    NOW + SignedDuration::from_hours(count)
}

fn server(names: &[&str]) -> Leaf {
    Leaf::server("api", names.iter().map(|name| (*name).to_owned()))
}

#[test]
fn a_leaf_is_kept_until_a_third_of_its_life_is_left() {
    let ca = Authority::generate("ca", NOW).unwrap();
    let leaf = server(&["api.example", "10.0.0.1", "2001:DB8:0::1"]);
    let (first, due) = ca.ensure(&leaf, None, LIFE, NOW).unwrap();
    assert_eq!(due, hours(60));
    assert_eq!(ca.ensure(&leaf, Some(first.clone()), LIFE, hours(59)).unwrap().0, first);
    assert_ne!(ca.ensure(&leaf, Some(first.clone()), LIFE, hours(60)).unwrap().0, first);
}

#[test]
fn a_leaf_is_replaced_when_anything_about_it_is_wrong() {
    let (ca, other_ca) = (Authority::generate("ca", NOW).unwrap(), Authority::generate("ca", NOW).unwrap());
    let leaf = server(&["a"]);
    let good = ca.issue(&leaf, LIFE, NOW).unwrap();
    let wrong = [
        other_ca.issue(&leaf, LIFE, NOW).unwrap(),
        ca.issue(&server(&["a", "b"]), LIFE, NOW).unwrap(),
        ca.issue(&leaf.clone().also_client(), LIFE, NOW).unwrap(),
        KeyPair { private: SigningKey::generate().unwrap().private_pem(), ..good.clone() },
        KeyPair { public: "damaged".into(), ..good },
    ];
    for pair in wrong {
        assert_ne!(ca.ensure(&leaf, Some(pair.clone()), LIFE, NOW).unwrap().0, pair);
    }
}

#[test]
fn a_leaf_that_ends_with_its_ca_is_not_renewed_over_and_over() {
    let ca = Authority::generate("ca", NOW).unwrap();
    let end = ca.certificate().not_after;
    let leaf = Leaf::client("admin", Some("admins"));
    let (pair, due) = ca.ensure(&leaf, None, LIFE, end - SignedDuration::from_hours(3)).unwrap();
    assert_eq!(due, end);
    assert_eq!(ca.ensure(&leaf, Some(pair.clone()), LIFE, end - SignedDuration::from_mins(1)).unwrap().0, pair);
}

#[test]
fn an_unsound_ca_is_refused_with_the_cause() {
    let ca = Authority::generate("ca", NOW).unwrap();
    let load = |pair, now| Authority::load(pair, now).err().unwrap();
    let other_key = SigningKey::generate().unwrap().private_pem();
    assert!(matches!(load(KeyPair { private: other_key, ..ca.pair().clone() }, NOW), Error::KeyMismatch));
    assert!(matches!(load(KeyPair { private: String::new(), ..ca.pair().clone() }, NOW), Error::ParseKey));
    assert!(matches!(load(ca.issue(&server(&["a"]), LIFE, NOW).unwrap(), NOW), Error::NotAuthority));
    assert!(matches!(load(ca.pair().clone(), hours(100_000)), Error::Expired(_)));
}

#[test]
fn a_request_yields_its_names_and_refuses_other_kinds() {
    let key = rcgen::KeyPair::generate().unwrap();
    let mut params = rcgen::CertificateParams::new(["node".to_owned(), "10.0.0.1".to_owned()]).unwrap();
    let parse = |params: &rcgen::CertificateParams| {
        Request::parse(params.serialize_request(&key).unwrap().pem().unwrap().as_bytes())
    };
    assert_eq!(Vec::from_iter(parse(&params).unwrap().names), ["10.0.0.1", "node"]);
    params.subject_alt_names.push(rcgen::SanType::URI("spiffe://a".try_into().unwrap()));
    assert!(parse(&params).is_err());
}

#[test]
fn a_stub_request_has_the_public_half_of_its_key() {
    use base64::Engine;
    use rcgen::PublicKeyData;
    use x509_parser::prelude::{FromDer, X509CertificationRequest};

    for key_type in ["RSA3072", "ECDSAP256", "ECDSAP384", "ECDSAP521", "ED25519"] {
        let (stub, key) = Request::stub(key_type).unwrap();
        let der = base64::engine::general_purpose::STANDARD.decode(stub).unwrap();
        let info = X509CertificationRequest::from_der(&der).unwrap().1.certification_request_info;
        assert_eq!(info.subject_pki.raw, rcgen::KeyPair::from_pem(&key).unwrap().subject_public_key_info());
        assert_eq!(info.subject.iter().count(), 0);
    }
    assert!(matches!(Request::stub("DSA"), Err(Error::KeyType(_))));
}

#[test]
fn tokens_parse_back_and_secrets_stay_out_of_debug_output() {
    let token = BootstrapToken::generate().unwrap();
    assert_eq!(BootstrapToken::parse(&token.reveal()), Some(token.clone()));
    assert!(!format!("{token:?}").contains(&token.secret));
    assert!(!format!("{:?}", Authority::generate("ca", NOW).unwrap().pair()).contains("PRIVATE"));
}

#[test]
fn every_group_is_signed_and_read_back() {
    let now = jiff::Timestamp::now();
    let authority = Authority::generate("ca", now).unwrap();
    let pair =
        authority.issue(&Leaf::client("ada", ["a", "b", "c"]), jiff::SignedDuration::from_hours(1), now).unwrap();
    let certificate = Certificate::parse(&pair.public).unwrap();
    assert!(certificate.groups.iter().eq(["a", "b", "c"]) && certificate.is_signed_by(authority.certificate()));
}

#[test]
fn a_key_is_written_back_in_the_form_that_its_label_names() {
    let pkcs8 = pem::parse(SigningKey::generate().unwrap().private_pem()).unwrap();
    let key = EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_ASN1_SIGNING, pkcs8.contents()).unwrap();
    let der: EcPrivateKeyRfc5915Der = key.private_key().as_der().unwrap();
    let sec1 = certificate::encode("EC PRIVATE KEY", der.as_ref());
    assert_eq!(SigningKey::parse(&sec1).unwrap().private_pem(), sec1);
}
