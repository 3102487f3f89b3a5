//! One session, as the agent sees it: greets a replica, then dials what it asks for.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use h2::RecvStream;
use h2::server::SendResponse;
use http::{Method, Request, Response, StatusCode};
use tokio::io::BufReader;
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio_rustls::client::TlsStream;

use super::control::{self, Replicas};
use super::stream::Side;
use super::wire::{self, Answer, Greeting};
use super::{Agent, Node, Target, stream};
use crate::dial::bare;
use crate::pending;
use crate::socket::within;

const DIAL_DEADLINE: Duration = Duration::from_secs(12);

pub struct Session {
    pub replica: String,
    node: Arc<dyn Node>,
    stream: Box<TlsStream<BufReader<TcpStream>>>,
}

impl Session {
    pub async fn open(agent: &Agent, server_name: &str) -> io::Result<Self> {
        let token = agent.node.token().await?;
        let link = BufReader::with_capacity(wire::READ_BUFFER, agent.dialer.connect().await?);
        let mut stream = Box::new(agent.trust.connect(server_name, link).await?);
        stream.get_mut().1.set_buffer_limit(Some(wire::WRITE_BUFFER));
        let exchange = async {
            wire::send(&mut stream, &Greeting { version: wire::VERSION, token: token.trim().to_owned() }).await?;
            wire::receive(&mut stream).await
        };
        match within(pending::DEADLINE, "the greeting", exchange).await? {
            Answer::Welcome { replica } => Ok(Self { replica, node: agent.node.clone(), stream }),
            Answer::Refused { cause } => Err(io::Error::other(format!("the server refused: {cause}"))),
        }
    }

    /// Hands each list of replicas that the server sends to `learn`.
    pub async fn serve(self, learn: impl Fn(Replicas)) -> io::Result<()> {
        let (stream, silence) = control::watch_link(self.stream);
        let mut http = h2::server::Builder::new();
        http.initial_window_size(wire::STREAM_WINDOW)
            .initial_connection_window_size(wire::CONNECTION_WINDOW)
            .max_frame_size(wire::LARGEST_FRAME)
            .max_send_buffer_size(wire::LARGEST_FRAME as usize)
            .data_frame_budget(wire::SMALL_FRAME_BUDGET)
            .max_header_list_size(wire::LONGEST_HEADERS)
            .reset_stream_duration(wire::RESET_MEMORY)
            .max_concurrent_streams(wire::MOST_STREAMS)
            .max_pending_accept_reset_streams(wire::MOST_STREAMS as usize);
        let handshake = async { http.handshake(stream).await.map_err(io::Error::other) };
        let mut connection = within(pending::DEADLINE, "the HTTP/2 handshake", handshake).await?;
        let first = async { connection.accept().await.ok_or(io::ErrorKind::UnexpectedEof)?.map_err(io::Error::other) };
        let (request, mut respond) = within(pending::DEADLINE, "the server's first request", first).await?;
        let outgoing = respond.send_response(Response::new(()), false).map_err(io::Error::other)?;
        let no_replicas = watch::Sender::default();
        let requests = async {
            while let Some(request) = connection.accept().await {
                let (request, respond) = request.map_err(io::Error::other)?;
                if request.method() == Method::CONNECT {
                    tokio::spawn(carry(self.node.clone(), request, respond));
                }
            }
            Ok(())
        };
        tokio::select! {
            result = requests => result,
            result = control::converse((outgoing, request.into_body()), no_replicas.subscribe(), learn) => result,
            error = silence => Err(error),
        }
    }
}

async fn carry(node: Arc<dyn Node>, request: Request<RecvStream>, mut respond: SendResponse<Bytes>) {
    match Box::pin(within(DIAL_DEADLINE, "the dial", dial(&*node, &request))).await {
        Ok(mut target) => {
            if let Ok(outgoing) = respond.send_response(Response::new(()), false) {
                stream::join(target.split(), outgoing, request.into_body(), Side::Stream).await;
            }
        }
        Err(error) => {
            let cause = wire::one_line(&format!("cannot reach {}: {error}", request.uri()));
            let refusal =
                Response::builder().status(StatusCode::BAD_GATEWAY).header(wire::CAUSE_HEADER, cause).body(());
            if let Ok(refusal) = refusal {
                let _ = respond.send_response(refusal, true);
            }
        }
    }
}

async fn dial(node: &dyn Node, request: &Request<RecvStream>) -> io::Result<TcpStream> {
    let target = request.uri().host().map(bare).zip(request.uri().port_u16());
    let (host, port) = target.ok_or_else(|| io::Error::other("it is not a host and a port"))?;
    node.dial(Target { host, port, is_own_machine: request.headers().contains_key(wire::OWN_MACHINE_HEADER) }).await
}
