//! Reads the server name from a TLS ClientHello, and keeps the bytes for whoever ends the TLS.

use std::io;

use rustls::server::Acceptor;
use tokio::io::{AsyncRead, AsyncReadExt};

/// Several times what a hello with post-quantum key shares takes.
const LONGEST: usize = 16 * 1024;

pub(crate) struct ClientHello {
    /// In lower case.
    pub server_name: Option<String>,
    /// All that was read, which may go past the hello.
    pub bytes: Vec<u8>,
}

pub(crate) async fn read(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<ClientHello> {
    let invalid = |cause: String| io::Error::new(io::ErrorKind::InvalidData, cause);
    let mut bytes = Vec::with_capacity(2048);
    let mut acceptor = None;
    while bytes.len() < LONGEST {
        let known = bytes.len();
        if stream.take((LONGEST - known) as u64).read_buf(&mut bytes).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        // Made only now, so that a silent client does not cost one.
        let acceptor: &mut Box<Acceptor> = acceptor.get_or_insert_default();
        let mut fresh = &bytes[known..];
        while !fresh.is_empty() {
            acceptor.read_tls(&mut fresh)?;
            let accepted = acceptor.accept().map_err(|(error, _)| invalid(format!("not a TLS hello: {error}")))?;
            if let Some(accepted) = accepted {
                let hello = accepted.client_hello();
                let server_name = hello.server_name().map(|name| name.trim_end_matches('.').to_ascii_lowercase());
                return Ok(ClientHello { server_name, bytes });
            }
        }
    }
    Err(invalid(format!("the TLS hello is longer than {LONGEST} bytes")))
}

#[cfg(test)]
mod tests {
    use futures::executor::block_on;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn hello_for(name: &str, record_size: usize) -> Vec<u8> {
        crate::fuzzing::hello_for(name, record_size).unwrap()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn finds_the_name_however_it_is_cut(name in "[a-zA-Z]{1,40}\\.[a-z]{2,9}", record in 32..2000usize, cut: usize) {
            let bytes = hello_for(&name, record);
            let (front, back) = bytes.split_at(cut % bytes.len());
            let hello = block_on(read(&mut front.chain(back))).unwrap();
            prop_assert_eq!(hello.server_name, Some(name.to_lowercase()));
            prop_assert_eq!(hello.bytes, bytes);
        }

        #[test]
        fn noise_in_a_handshake_record_is_refused(noise: Vec<u8>) {
            let length = u8::try_from(noise.len()).unwrap();
            let bytes = [&[22, 3, 1, 0, length + 4, 1, 0, 0, length][..], &noise].concat();
            prop_assert_eq!(block_on(read(&mut &bytes[..])).err().unwrap().kind(), io::ErrorKind::InvalidData);
        }

        #[test]
        fn a_damaged_hello_is_refused_or_kept_whole(at: usize, value: u8) {
            let mut bytes = hello_for("a.example", 2000);
            let at = at % bytes.len();
            prop_assert!(block_on(read(&mut &bytes[..at])).is_err());
            bytes[at] = value;
            if let Ok(hello) = block_on(read(&mut &bytes[..])) {
                prop_assert_eq!(hello.bytes, bytes);
            }
        }
    }

    #[test]
    fn an_endless_hello_is_cut_off() {
        let start: &[u8] = &[22, 3, 1, 0x40, 0, 1, 0, 0xf0, 0];
        let error = block_on(read(&mut start.chain(tokio::io::repeat(0)))).err().unwrap();
        assert!(error.to_string().contains("longer than"), "{error}");
    }
}
