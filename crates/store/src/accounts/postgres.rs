//! In PostgreSQL a tenant is a role that owns one database, to which nobody else may connect.

use berth_api::account::{Identity, Password};
use berth_api::connection::Connection;
use postgres_protocol::escape::{escape_identifier, escape_literal};
use postgres_protocol::password::scram_sha_256;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::task::AbortHandle;
use tokio_postgres::types::Type;
use tokio_postgres::{Client, Config, NoTls};

use crate::{Error, Result, tls};

/// Its length, and the code that asks for TLS.
const TLS_REQUEST: [u8; 8] = [0, 0, 0, 8, 4, 210, 22, 47];

pub struct Session {
    client: Client,
    driver: AbortHandle,
}

impl From<tokio_postgres::Error> for Error {
    fn from(error: tokio_postgres::Error) -> Self {
        match error.as_db_error() {
            Some(refusal) => Self::Refused(refusal.message().to_owned()),
            None => Self::unreachable(error),
        }
    }
}

impl Session {
    pub async fn open(connection: &Connection) -> Result<Self> {
        let server = &connection.servers[0];
        let mut stream = tls::dial(server).await?;
        let Some(settings) = &connection.tls else { return Self::log_in(connection, stream).await };
        stream.write_all(&TLS_REQUEST).await.map_err(Error::unreachable)?;
        if stream.read_u8().await.map_err(Error::unreachable)? != b'S' {
            return Err(Error::Unfit("it offers no TLS: turn that on, or add ?sslmode=disable to the url".into()));
        }
        Self::log_in(connection, tls::secure(stream, &server.host(), settings, b"postgresql").await?).await
    }

    async fn log_in(
        connection: &Connection,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    ) -> Result<Self> {
        let database = if connection.database.is_empty() { "postgres" } else { &connection.database };
        let mut config = Config::new();
        config.user(&connection.user).password(&connection.password).dbname(database).application_name("berth");
        let (client, driver) = config.connect_raw(stream, NoTls).await?;
        Ok(Self { client, driver: tokio::spawn(driver).abort_handle() })
    }

    pub async fn check(&self) -> Result<String> {
        let query = "SELECT current_setting('server_version'), rolsuper OR (rolcreatedb AND rolcreaterole) \
            FROM pg_roles WHERE rolname = current_user";
        let row = self.client.query_one(query, &[]).await?;
        if !row.try_get::<_, bool>(1)? {
            return Err(Error::Unfit("the user in its url needs CREATEDB and CREATEROLE".into()));
        }
        Ok(row.try_get::<_, &str>(0)?.split(' ').next().unwrap_or_default().to_owned())
    }

    pub async fn holds(&self, identity: &Identity) -> Result<bool> {
        self.finds("SELECT FROM pg_database WHERE datname = $1", identity).await
    }

    pub async fn grant(&self, identity: &Identity, password: &Password) -> Result<()> {
        let name = escape_identifier(identity.as_str());
        if !self.finds("SELECT FROM pg_roles WHERE rolname = $1", identity).await? {
            self.run(&format!("CREATE ROLE {name}")).await?;
        }
        // An admin who is no superuser can give a database only to a role that it is a member of.
        self.run(&format!("GRANT {name} TO CURRENT_USER")).await?;
        if !self.holds(identity).await? {
            // Closed, since a new database is open to every role.
            self.run(&format!("CREATE DATABASE {name} OWNER {name} TEMPLATE template0 ALLOW_CONNECTIONS false"))
                .await?;
        }
        self.run(&format!("REVOKE ALL ON DATABASE {name} FROM PUBLIC")).await?;
        self.run(&format!("ALTER DATABASE {name} ALLOW_CONNECTIONS true")).await?;
        // A verifier, since the server may log the statement.
        let verifier = escape_literal(&scram_sha_256(password.as_str().as_bytes()));
        self.run(&format!("ALTER ROLE {name} LOGIN PASSWORD {verifier}")).await
    }

    pub async fn erase(&self, identity: &Identity) -> Result<()> {
        let name = escape_identifier(identity.as_str());
        self.run(&format!("DROP DATABASE IF EXISTS {name} WITH (FORCE)")).await?;
        self.run(&format!("DROP ROLE IF EXISTS {name}")).await
    }

    async fn finds(&self, query: &str, identity: &Identity) -> Result<bool> {
        Ok(!self.client.query_typed(query, &[(&identity.as_str(), Type::NAME)]).await?.is_empty())
    }

    /// These statements take no parameters, so what they hold is escaped.
    pub async fn run(&self, statement: &str) -> Result<()> {
        Ok(self.client.batch_execute(statement).await?)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.driver.abort();
    }
}
