//! The lab's DNS server, which is every machine's resolver.
//!
//! | Name | Answer |
//! |---|---|
//! | `sandbox.local` | The switch, where the registry is |
//! | `MACHINE.sandbox.local` | The machine |
//! | `gateway.sandbox.local`, and all below it | The first machine |
//! | Any other | The computer's resolver's with an uplink, else "no such name" |

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::addresses::{DOMAIN, GATEWAY_DOMAIN, PUBLIC, SWITCH};
use crate::paths::Paths;
use crate::state::State;
use crate::{MachineName, files};

const PORT: u16 = 53;
const TTL: u32 = 5;
const MOST_AT_ONCE: usize = 256;
const LARGEST_DATAGRAM: usize = 4096;
const UPSTREAM_TIMEOUT: Duration = Duration::from_secs(2);
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
enum Transport {
    Udp,
    Tcp,
}

struct Server {
    paths: Paths,
    /// Runs tasks on the computer's network. Unset without an uplink.
    outside: Option<Handle>,
}

/// Returns once it listens.
pub async fn serve(paths: Paths, outside: Option<Handle>) -> Result<()> {
    let socket = Arc::new(UdpSocket::bind((SWITCH, PORT)).await.context("cannot serve DNS")?);
    let listener = TcpListener::bind((SWITCH, PORT)).await.context("cannot serve DNS")?;
    let server = Arc::new(Server { paths, outside });
    let slots = Arc::new(Semaphore::new(MOST_AT_ONCE));
    tokio::spawn(async move {
        let mut buffer = vec![0; LARGEST_DATAGRAM];
        while let Ok(slot) = slots.clone().acquire_owned().await {
            let server = server.clone();
            tokio::select! {
                Ok((length, client)) = socket.recv_from(&mut buffer) => {
                    let (socket, query) = (socket.clone(), buffer[..length].to_vec());
                    tokio::spawn(async move {
                        let _slot = slot;
                        socket.send_to(&server.answer(query, Transport::Udp).await?, client).await?;
                        anyhow::Ok(())
                    });
                }
                Ok((stream, _)) = listener.accept() => {
                    tokio::spawn(async move {
                        let _slot = slot;
                        timeout(CONNECTION_TIMEOUT, server.converse(stream)).await
                    });
                }
                else => tokio::time::sleep(super::PAUSE).await,
            }
        }
    });
    Ok(())
}

impl Server {
    async fn converse(&self, mut stream: TcpStream) -> Result<()> {
        loop {
            let reply = self.answer(read_message(&mut stream).await?, Transport::Tcp).await?;
            write_message(&mut stream, &reply).await?;
        }
    }

    async fn answer(&self, query: Vec<u8>, transport: Transport) -> Result<Vec<u8>> {
        let packet = Packet::parse(&query)?;
        let name = packet.questions.first().context("no question")?.qname.to_string().to_ascii_lowercase();
        if let Some(outside) = self.outside.as_ref().filter(|_| !is_within(&name, "local")) {
            return match outside.spawn(ask_upstream(query.clone(), transport)).await? {
                Some(answer) => Ok(answer),
                None => reply(&packet, Err(RCODE::ServerFailure)),
            };
        }
        reply(&packet, look_up(&State::require(&self.paths)?, &name).ok_or(RCODE::NameError))
    }
}

fn is_within(name: &str, domain: &str) -> bool {
    name.strip_suffix(domain).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

fn look_up(state: &State, name: &str) -> Option<Vec<IpAddr>> {
    if name == DOMAIN {
        return Some(vec![if state.nodes.is_some() { PUBLIC } else { SWITCH }.into()]);
    }
    if is_within(name, GATEWAY_DOMAIN) {
        // IPv4 alone: that is all that a Service has by default, and all that gets through the NAT router.
        return Some(state.machines.get(&MachineName::first())?.addresses(false));
    }
    let machine = name.strip_suffix(DOMAIN)?.strip_suffix('.')?.parse::<MachineName>().ok()?;
    Some(state.machines.get(&machine)?.addresses(state.ipv6))
}

fn reply(query: &Packet<'_>, outcome: Result<Vec<IpAddr>, RCODE>) -> Result<Vec<u8>> {
    let question = query.questions.first().context("no question")?;
    let mut reply = Packet::new_reply(query.id());
    reply.set_flags(PacketFlag::AUTHORITATIVE_ANSWER | PacketFlag::RECURSION_AVAILABLE);
    if query.has_flags(PacketFlag::RECURSION_DESIRED) {
        reply.set_flags(PacketFlag::RECURSION_DESIRED);
    }
    reply.questions.push(question.clone());
    *reply.rcode_mut() = outcome.as_ref().err().copied().unwrap_or(RCODE::NoError);
    for address in outcome.unwrap_or_default() {
        let data = match (address, question.qtype) {
            (IpAddr::V4(address), QTYPE::TYPE(TYPE::A)) => RData::A(address.into()),
            (IpAddr::V6(address), QTYPE::TYPE(TYPE::AAAA)) => RData::AAAA(address.into()),
            _ => continue,
        };
        reply.answers.push(ResourceRecord::new(question.qname.clone(), CLASS::IN, TTL, data));
    }
    Ok(reply.build_bytes_vec_compressed()?)
}

/// The file is read each time, since a laptop changes networks.
async fn ask_upstream(query: Vec<u8>, transport: Transport) -> Option<Vec<u8>> {
    for server in name_servers(&files::read("/etc/resolv.conf").ok()?) {
        if let Ok(Ok(answer)) = timeout(UPSTREAM_TIMEOUT, exchange((server, PORT).into(), &query, transport)).await {
            return Some(answer);
        }
    }
    None
}

fn name_servers(resolv_conf: &str) -> Vec<IpAddr> {
    let address = |line: &str| line.trim().strip_prefix("nameserver")?.split_whitespace().next()?.parse().ok();
    resolv_conf.lines().filter_map(address).take(3).collect()
}

async fn exchange(server: SocketAddr, query: &[u8], transport: Transport) -> Result<Vec<u8>> {
    match transport {
        Transport::Tcp => {
            let mut stream = TcpStream::connect(server).await?;
            write_message(&mut stream, query).await?;
            read_message(&mut stream).await
        }
        Transport::Udp => {
            let any: IpAddr =
                if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
            let socket = UdpSocket::bind((any, 0)).await?;
            socket.connect(server).await?;
            socket.send(query).await?;
            let mut answer = Vec::with_capacity(LARGEST_DATAGRAM);
            socket.recv_buf(&mut answer).await?;
            Ok(answer)
        }
    }
}

async fn read_message(stream: &mut TcpStream) -> Result<Vec<u8>> {
    let mut message = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut message).await?;
    Ok(message)
}

async fn write_message(stream: &mut TcpStream, message: &[u8]) -> Result<()> {
    Ok(stream.write_all(&[&u16::try_from(message.len())?.to_be_bytes(), message].concat()).await?)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use simple_dns::{Name, Question};

    use super::*;

    fn state() -> State {
        let machine = |number, nat| serde_json::json!({"number": number, "nat": nat, "version": "v1.34.3", "system": "", "halted": false});
        let state = serde_json::json!({
            "ports": {"api": 1, "gateway": 2, "registry": 3},
            "owner": 0, "ipv6": true, "uplink": false, "founded": true, "builds": [],
            "machines": {"management": machine(10, false), "far": machine(11, true)},
        });
        serde_json::from_value(state).unwrap()
    }

    fn query(kind: TYPE) -> Packet<'static> {
        let mut query = Packet::new_query(7);
        query.questions.push(Question::new(Name::new_unchecked(DOMAIN), kind.into(), CLASS::IN.into(), false));
        query
    }

    #[test]
    fn the_labs_names_resolve_and_no_others() {
        let addresses = |name| look_up(&state(), name).map(|all| format!("{all:?}"));
        assert_eq!(addresses("sandbox.local").unwrap(), "[10.77.0.1]");
        assert_eq!(addresses("a.b.gateway.sandbox.local").unwrap(), "[10.77.0.10]");
        assert_eq!(addresses("management.sandbox.local").unwrap(), "[10.77.0.10, fd77::a]");
        assert_eq!(addresses("far.sandbox.local").unwrap(), "[192.168.77.11]");
        for name in ["", "farsandbox.local", "agateway.sandbox.local", "a.far.sandbox.local", "example.com"] {
            assert_eq!(addresses(name), None, "{name}");
        }
    }

    #[test]
    fn a_name_without_the_asked_family_still_exists() {
        for (kind, answers) in [(TYPE::A, 1), (TYPE::AAAA, 0)] {
            let bytes = reply(&query(kind), Ok(vec![SWITCH.into()])).unwrap();
            let packet = Packet::parse(&bytes).unwrap();
            assert_eq!((packet.id(), packet.rcode(), packet.answers.len()), (7, RCODE::NoError, answers));
        }
    }

    #[test]
    fn name_servers_are_read_past_comments_and_nonsense() {
        let servers =
            name_servers("#nameserver 192.0.2.9\nnameserver\t192.0.2.1 # first\nnameserver x\nnameserver ::1");
        assert_eq!(format!("{servers:?}"), "[192.0.2.1, ::1]");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_damaged_query_is_dropped_or_answered_under_its_own_id(at in 0..31_usize, byte: u8, length in 0..40_usize) {
            let mut bytes = query(TYPE::A).build_bytes_vec().unwrap();
            bytes[at] = byte;
            bytes.truncate(length);
            if let Ok(packet) = Packet::parse(&bytes) && let Ok(answer) = reply(&packet, Err(RCODE::NameError)) {
                prop_assert_eq!(&answer[..2], &bytes[..2]);
            }
        }
    }
}
