//! What a connection Secret says: where a server is, who logs in, and how TLS is checked.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use url::Url;

use crate::address::HostPort;
use crate::data_store::Driver;

const MOST_SERVERS: usize = 9;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-');

/// It has no `Debug`, since it holds a password and a key.
#[derive(Clone, PartialEq)]
pub struct Connection {
    pub driver: Driver,
    /// Never empty. Only etcd has more than one.
    pub servers: Vec<HostPort>,
    pub user: String,
    pub password: String,
    /// Empty if the URL names none.
    pub database: String,
    /// `None` only if the URL turns TLS off.
    pub tls: Option<Tls>,
}

/// All in PEM form.
#[derive(Clone, Default, PartialEq)]
pub struct Tls {
    /// Without it, the public CAs are trusted.
    pub ca: Option<String>,
    /// A certificate and its key.
    pub client: Option<(String, String)>,
}

/// None of these quotes the URL, which holds a password.
#[derive(Debug, thiserror::Error, PartialEq)]
pub enum ConnectionError {
    #[error("it has no key url")]
    NoUrl,
    #[error("its url cannot be read ({0}): percent-encode any special characters in the password")]
    Malformed(String),
    #[error("its url must start with postgres:// or mysql://, or be a list of https:// URLs for etcd")]
    Scheme,
    #[error("its url names no user, or one with a colon")]
    User,
    #[error("the database's name in its url may hold only letters, digits, - and _")]
    Database,
    #[error("the only option that its url may have is sslmode, set to verify-full or disable")]
    Option,
    #[error("an etcd URL has only a host and a port, and there may be {MOST_SERVERS}; the account is in tls.crt")]
    EtcdUrl,
    #[error("it must have both tls.crt and tls.key, or neither")]
    HalfIdentity,
}

impl Connection {
    /// `read` gives the Secret's keys.
    pub fn parse(read: impl Fn(&str) -> Option<String>) -> Result<Self, ConnectionError> {
        // Editors on Windows begin a file with a byte order mark.
        let read =
            |key| Some(read(key)?.trim_start_matches('\u{feff}').to_owned()).filter(|text| !text.trim().is_empty());
        let client = match (read("tls.crt"), read("tls.key")) {
            (Some(certificate), Some(key)) => Some((certificate, key)),
            (None, None) => None,
            _ => return Err(ConnectionError::HalfIdentity),
        };
        let (tls, url) = (Tls { ca: read("ca.crt"), client }, read("url").ok_or(ConnectionError::NoUrl)?);
        match url.trim().split_once("://") {
            Some(("https", _)) => Self::etcd(&url, tls),
            Some(("postgres" | "postgresql", _)) => Self::sql(Driver::PostgreSQL, &parse(&url)?, 5432, tls),
            Some(("mysql", _)) => Self::sql(Driver::MySQL, &parse(&url)?, 3306, tls),
            _ => Err(ConnectionError::Scheme),
        }
    }

    /// The key `url` from which this would be read.
    pub fn url(&self) -> String {
        let scheme = match self.driver {
            Driver::Etcd => return self.servers.iter().map(HostPort::https_url).collect::<Vec<_>>().join(","),
            Driver::PostgreSQL => "postgres",
            Driver::MySQL => "mysql",
        };
        let [user, password] = [&self.user, &self.password].map(|text| utf8_percent_encode(text, ESCAPED));
        let mode = if self.tls.is_some() { "verify-full" } else { "disable" };
        format!("{scheme}://{user}:{password}@{}/{}?sslmode={mode}", self.servers[0], self.database)
    }

    fn etcd(list: &str, tls: Tls) -> Result<Self, ConnectionError> {
        let member = |text: &str| {
            let url = parse(text)?;
            let is_bare = url.scheme() == "https" && !url.authority().contains('@') && url.path() == "/";
            // The parser drops a port that is the scheme's own.
            let port = if text.trim().trim_end_matches('/').ends_with(":443") { 443 } else { 2379 };
            if is_bare && url.query().is_none() { server(&url, port) } else { Err(ConnectionError::EtcdUrl) }
        };
        let servers = list.split(',').map(member).collect::<Result<Vec<_>, _>>()?;
        if servers.len() > MOST_SERVERS {
            return Err(ConnectionError::EtcdUrl);
        }
        let (user, password, database) = Default::default();
        Ok(Self { driver: Driver::Etcd, servers, user, password, database, tls: Some(tls) })
    }

    fn sql(driver: Driver, url: &Url, default_port: u16, tls: Tls) -> Result<Self, ConnectionError> {
        let mut tls = Some(tls);
        for (name, value) in url.query_pairs() {
            match (&*name, &*value) {
                ("sslmode", "verify-full") => {}
                ("sslmode", "disable") => tls = None,
                _ => return Err(ConnectionError::Option),
            }
        }
        let decode = |text| match percent_decode_str(text).decode_utf8() {
            Ok(text) if !text.contains('\0') => Ok(text.into_owned()),
            _ => Err(ConnectionError::Malformed("it is not text".into())),
        };
        let (user, password) = (decode(url.username())?, decode(url.password().unwrap_or_default())?);
        let database = url.path().trim_start_matches('/').to_owned();
        if user.is_empty() || user.contains(':') {
            return Err(ConnectionError::User);
        }
        if !database.bytes().all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_')) {
            return Err(ConnectionError::Database);
        }
        Ok(Self { driver, servers: vec![server(url, default_port)?], user, password, database, tls })
    }
}

fn parse(text: &str) -> Result<Url, ConnectionError> {
    Url::parse(text.trim()).map_err(|why| ConnectionError::Malformed(why.to_string()))
}

fn server(url: &Url, default_port: u16) -> Result<HostPort, ConnectionError> {
    HostPort::new(url.host_str().unwrap_or_default(), url.port().unwrap_or(default_port))
        .map_err(|_| ConnectionError::Malformed("its host is neither a DNS name nor an IP address".into()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn of(url: &str) -> Result<Connection, ConnectionError> {
        Connection::parse(|key| (key == "url").then(|| url.to_owned()))
    }

    #[test]
    fn reads_all_three_kinds() {
        let servers = |url| of(url).unwrap().servers.iter().map(ToString::to_string).collect::<Vec<_>>();
        assert_eq!(
            servers("https://a.test, https://[fd00::1]:1/,https://b:443\n"),
            ["a.test:2379", "[fd00::1]:1", "b:443"]
        );
        assert_eq!(servers("\u{feff}mysql://root@10.0.0.1\r\n"), ["10.0.0.1:3306"]);
        let postgres = of("postgresql://admin:p%40ss%2F@[fd00::1]/main?sslmode=disable").unwrap();
        assert_eq!([&postgres.user, &postgres.password, &postgres.database], ["admin", "p@ss/", "main"]);
        assert!(postgres.tls.is_none() && of("postgres://admin@db").unwrap().tls.is_some());
    }

    #[test]
    fn refuses_what_it_cannot_honour() {
        for (url, error) in [
            ("", ConnectionError::NoUrl),
            ("sqlite:///etc/passwd", ConnectionError::Scheme),
            ("http://etcd:2379", ConnectionError::Scheme),
            ("https://a,http://b", ConnectionError::EtcdUrl),
            ("https://root:word@a", ConnectionError::EtcdUrl),
            ("postgres://db/x", ConnectionError::User),
            ("postgres://u@db/x?sslmode=prefer", ConnectionError::Option),
            ("postgres://u@db/x?sslrootcert=/etc/berth/sa.key", ConnectionError::Option),
            ("mysql://u@db/x`y", ConnectionError::Database),
        ] {
            assert_eq!(of(url).err(), Some(error), "{url}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_password_survives_its_url(password in "\\PC*") {
            let connection = Connection { password, ..of("mysql://u@[fd00::1]/x").unwrap() };
            prop_assert!(of(&connection.url()) == Ok(connection));
        }

        #[test]
        fn no_error_quotes_the_password(scheme in "(mysql|postgres|https|x)", around in "[ -~]{0,6}") {
            if let Err(error) = of(&format!("{scheme}://u:{around}sesame{around}@db/x")) {
                prop_assert!(!error.to_string().contains("sesame"));
            }
        }
    }
}
