//! Tokens, TLS, and the rule on addresses.

use std::fs;

use paceline_grpc::ErrorKind::*;
use paceline_grpc::{Client, Server};

use crate::process::Process;
use crate::{assert_refused, pair};

/// 127.0.0.1, spelt so that it does not count as loopback: a check that let it through would still
/// open nothing to the network.
const DISGUISED: &str = "[::ffff:127.0.0.1]:0";

/// A certificate for 127.0.0.1, and its key.
fn identity() -> (String, String) {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    (made.cert.pem(), made.signing_key.serialize_pem())
}

#[test]
fn only_a_client_with_the_token_and_tls_is_served() {
    let (folder, (certificate, key)) = (tempfile::tempdir().unwrap(), identity());
    for (file, text) in [("token", "sesame\n"), ("cert", &certificate), ("key", &key)] {
        fs::write(folder.path().join(file), text).unwrap();
    }
    let flags = "--token-file token --tls-certificate cert --tls-key key";
    let mut server = Process::server(folder.path(), flags);
    let address = server.address();
    let plain = Client::builder(address).retries(0);
    let secure = plain.clone().tls(&certificate);

    assert_refused(secure.clone().connect(), Unauthenticated, "the token is missing");
    for token in ["sesam", "sesamE", "sesame!"] {
        assert_refused(
            secure.clone().token(token).connect(),
            Unauthenticated,
            "the token is wrong",
        );
    }
    assert_refused(plain.clone().token("sesame").connect(), Unreachable, "");
    assert_refused(plain.token("sesame").tls(identity().0).connect(), Unreachable, "certificate");

    let mut client = secure.token("sesame").connect().unwrap();
    let stats = client.stats().unwrap();
    assert_eq!((stats.clients, stats.refusals), (1, 4));
    assert!(!format!("{client:?}").contains("sesame"));

    let flags = format!("--connect {address} --token-file token --tls-authority cert --epochs 1");
    assert!(Process::trainer(folder.path(), &flags).succeed().contains("test accuracy"));
    assert_refused(client.initialize(&pair().build().unwrap().snapshot()), Mismatch, "");
}

#[test]
fn an_address_that_is_not_loopback_is_refused_before_anything_listens() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("token"), "sesame").unwrap();
    for flags in ["", "--token-file token"] {
        let flags = format!("--listen {DISGUISED} {flags}");
        Process::server(folder.path(), &flags).fail("both a token and TLS, or `insecure`");
    }
    let flags = format!("--metrics {DISGUISED}");
    Process::server(folder.path(), &flags).fail("expected loopback or --insecure");
    // With the flag the start gets as far as the next check.
    fs::write(folder.path().join("empty"), "").unwrap();
    let flags = format!("--listen {DISGUISED} --metrics {DISGUISED} --insecure --token-file empty");
    Process::server(folder.path(), &flags).fail("the token must be");

    assert_refused(Client::builder(DISGUISED).token("sesame").connect(), Setting, "only with TLS");
    assert!(Server::builder().start().unwrap().address().ip().is_loopback());
}

#[test]
fn unusable_secrets_are_refused_and_never_shown() {
    let ((certificate, _), (_, other_key)) = (identity(), identity());
    assert_refused(Server::builder().tls("junk", "junk").start(), Setting, "TLS");
    assert_refused(Server::builder().tls(certificate, other_key).start(), Setting, "TLS");
    assert_refused(Server::builder().token("two words").start(), Setting, "token");

    let server = Server::builder().start().unwrap();
    let builder = Client::builder(server.address()).token("sesame");
    assert!(!format!("{builder:?}").contains("sesame"));
    assert_refused(builder.tls("junk").connect(), Setting, "PEM");
    assert_refused(Server::builder().listen(server.address()).start(), Io, "cannot listen on");
    assert_refused(Server::builder().listen("no port").start(), Io, "on \"no port\"");
    assert!(Server::builder().listen("localhost:0").start().unwrap().address().ip().is_loopback());
}

#[test]
fn a_failed_handshake_is_not_retried_and_tells_how_to_make_a_certificate() {
    let certificate = |host: &str, is_ca| {
        let key = rcgen::KeyPair::generate().unwrap();
        let mut params = rcgen::CertificateParams::new([host.to_owned()]).unwrap();
        params.is_ca = is_ca;
        (params.self_signed(&key).unwrap().pem(), key.serialize_pem())
    };
    let signers = certificate("127.0.0.1", rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained));
    let (elsewhere, good) = (certificate("192.0.2.1", rcgen::IsCa::NoCa), identity());
    for (served, trusted) in [
        (Some(&signers), &signers),
        (Some(&elsewhere), &elsewhere),
        (Some(&good), &identity()),
        (None, &good),
    ] {
        let builder =
            served.into_iter().fold(Server::builder(), |it, (cert, key)| it.tls(cert, key));
        let server = builder.start().unwrap();
        let client = Client::builder(server.address()).tls(&trusted.0).retries(u32::MAX);
        assert_refused(client.connect(), Unreachable, "-addext subjectAltName=IP:");
    }
}
