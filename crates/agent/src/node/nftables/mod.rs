//! Tables of nftables, written whole over netlink. Berth's image has no `nft`.

mod foreign;

use std::net::IpAddr;

use anyhow::{Context, Result};
use ipnet::IpNet;
use netlink_packet_netfilter::nftables::{
    Bitwise, ChainAttribute, ChainMessage, Cmp, DataAttribute, Expressions, Hook, HookNumber, Immediate,
    InetHookNumber, ListAttribute, Lookup, Meta, MetaKey, NfTablesMessage, Operator, Payload, Register, RuleAttribute,
    RuleMessage, SetAttribute, SetElementAttribute, SetElementFlags, SetElementList, SetElementMessage, SetFlags,
    SetMessage, TableAttribute, TableMessage, VerdictAttribute,
};
use netlink_packet_netfilter::none::ControlMessage;
use netlink_packet_netfilter::{NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily};
use nix::libc;
use nix::sys::socket::setsockopt;
use nix::sys::socket::sockopt::{SndBuf, SndBufForce};
use rtnetlink::packet_core::{
    DefaultNla, NLM_F_APPEND, NLM_F_CREATE, NLM_F_DUMP, NLM_F_REQUEST, NetlinkBuffer, NetlinkMessage, NetlinkPayload,
};
use rtnetlink::sys::protocols::NETLINK_NETFILTER;
use rtnetlink::sys::{Socket, SocketAddr};

pub use self::foreign::ForeignChain;

/// An attribute holds at most 64 KiB.
const ELEMENTS_A_MESSAGE: usize = 500;
/// The kernel's numbers.
const NFTABLES_SUBSYSTEM: u16 = 10;
const NETWORK_HEADER: u32 = 1;
const TRANSPORT_HEADER: u32 = 2;
const NOT_IN_SET: u32 = 1;
const VERDICT_TYPE: u32 = 0xffff_ff00;
const ESTABLISHED_OR_RELATED: u32 = 0b110;
const BETWEEN_CONNTRACK_AND_NAT: i32 = -150;
const AFTER_NAT: i32 = 150;
const LOCAL_ADDRESS: u32 = 2;
/// How the plugin ptp names the node's end of a pod's link.
pub const POD_INTERFACES: &str = "veth";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const ALL: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    fn protocol(self) -> NetfilterProtoFamily {
        if self == Self::V4 { NetfilterProtoFamily::IPv4 } else { NetfilterProtoFamily::IPv6 }
    }

    fn length(self) -> u32 {
        if self == Self::V4 { 4 } else { 16 }
    }

    /// By which `nft list` knows how to print a set.
    fn key_type(self) -> u32 {
        if self == Self::V4 { 7 } else { 8 }
    }
}

pub fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().to_vec(),
        IpAddr::V6(address) => address.octets().to_vec(),
    }
}

/// Which addresses of a packet are looked up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Address {
    Source,
    Destination,
    /// One after the other.
    Both,
}

#[derive(Clone, Debug)]
pub enum Verdict {
    Accept,
    Drop,
    Jump(String),
}

/// A part of a rule. The rule ends at the first test that fails.
pub type Step = Vec<Expressions>;

/// A table of the family `inet`, in the making.
pub struct Table {
    name: &'static str,
    batch: Vec<u8>,
    sets: u32,
}

impl Table {
    pub fn new(name: &'static str) -> Self {
        let mut table = Self::removal(name);
        table.add(NfTablesMessage::NewTable(table.message()));
        table
    }

    /// Deleting a table that does not exist is an error, and adding one that does is not.
    fn removal(name: &'static str) -> Self {
        let mut table = Self { name, batch: encode(ControlMessage::BatchBegin, 0), sets: 0 };
        table.add(NfTablesMessage::NewTable(table.message()));
        table.batch.extend(encode(NfTablesMessage::DeleteTable(table.message()), 0));
        table
    }

    pub fn remove(name: &'static str) -> Result<()> {
        match Self::removal(name).commit() {
            // A kernel without nftables has no table either.
            Err(error) if matches!(error.raw_os_error(), Some(libc::EPROTONOSUPPORT | libc::EOPNOTSUPP)) => Ok(()),
            outcome => outcome.with_context(|| format!("cannot remove the nftables table {name}")),
        }
    }

    /// Whether the kernel's table of that name has any rule in the chain. A restart of a firewall flushes them.
    pub fn has_rules(name: &str, chain: &str) -> bool {
        let request = encode(NfTablesMessage::GetRule(rules_of(name, chain)), NLM_F_DUMP);
        exchange(&request).is_ok_and(|answers| answers.iter().any(|it| matches!(it, NfTablesMessage::NewRule(_))))
    }

    /// With a hook, packets enter it by themselves.
    pub fn chain(&mut self, name: &str, hook: Option<InetHookNumber>) {
        self.chain_at(name, hook, 0);
    }

    /// For packets that have just arrived. Their connection is known, and their destination is not translated yet.
    pub fn chain_before_nat(&mut self, name: &str) {
        self.chain_at(name, Some(InetHookNumber::PreRouting), BETWEEN_CONNTRACK_AND_NAT);
    }

    /// For packets that leave, with the source that NAT has given them.
    pub fn chain_after_nat(&mut self, name: &str) {
        self.chain_at(name, Some(InetHookNumber::PostRouting), AFTER_NAT);
    }

    fn chain_at(&mut self, name: &str, hook: Option<InetHookNumber>, priority: i32) {
        let mut attributes = vec![ChainAttribute::Table(self.name.into()), ChainAttribute::Name(name.into())];
        if let Some(hook) = hook {
            let hook = vec![Hook::Number(HookNumber::Inet(hook)), Hook::Priority(priority.cast_unsigned())];
            attributes.extend([ChainAttribute::Type("filter".into()), ChainAttribute::Hook(hook)]);
        }
        self.add(NfTablesMessage::NewChain(ChainMessage { attributes }));
    }

    pub fn rule(&mut self, chain: &str, steps: impl IntoIterator<Item = Step>) {
        let mut rule = rules_of(self.name, chain);
        rule.attributes.push(RuleAttribute::Expressions(steps.into_iter().flatten().map(Into::into).collect()));
        self.batch.extend(encode(NfTablesMessage::NewRule(rule), NLM_F_CREATE | NLM_F_APPEND));
    }

    /// A set for [`among`], of ranges that rise and do not touch, each from its first to its last address.
    pub fn ranges(&mut self, family: Family, ranges: &[(IpAddr, IpAddr)]) -> String {
        let own = ranges.iter().filter(|(first, _)| Family::of(*first) == family);
        let bounds = own.flat_map(|(first, last)| {
            let end = after(*last)
                .map(|end| vec![key(octets(end)), SetElementAttribute::Flags(SetElementFlags::IntervalEnd)]);
            [vec![key(octets(*first))]].into_iter().chain(end)
        });
        self.set(vec![SetAttribute::Flags(SetFlags::Interval)], family.key_type(), family.length(), bounds.collect())
    }

    /// A set for [`among`] with [`Address::Both`], of each of `addresses` paired with itself.
    pub fn pairs(&mut self, family: Family, addresses: impl Iterator<Item = IpAddr>) -> String {
        let pairs = addresses.filter(|it| Family::of(*it) == family).map(|it| vec![key(octets(it).repeat(2))]);
        self.set(Vec::new(), family.key_type() << 6 | family.key_type(), 2 * family.length(), pairs.collect())
    }

    /// A map for [`verdict_by`].
    pub fn verdicts(&mut self, family: Family, entries: &[(IpAddr, Verdict)]) -> String {
        let own = entries.iter().filter(|(address, _)| Family::of(*address) == family);
        let elements =
            own.map(|(address, verdict)| vec![key(octets(*address)), SetElementAttribute::Data(verdict.data())]);
        let kind = vec![SetAttribute::Flags(SetFlags::Map), SetAttribute::DataType(VERDICT_TYPE)];
        self.set(kind, family.key_type(), family.length(), elements.collect())
    }

    /// Replaces the kernel's table in one step.
    pub fn commit(mut self) -> std::io::Result<()> {
        self.batch.extend(encode(ControlMessage::BatchEnd, 0));
        exchange(&self.batch).map(drop)
    }

    fn set(
        &mut self,
        mut attributes: Vec<SetAttribute>,
        key_type: u32,
        length: u32,
        elements: Vec<Vec<SetElementAttribute>>,
    ) -> String {
        self.sets += 1;
        let name = format!("set{}", self.sets);
        attributes.extend([
            SetAttribute::Table(self.name.into()),
            SetAttribute::Name(name.clone()),
            SetAttribute::KeyType(key_type),
            SetAttribute::KeyLen(length),
            SetAttribute::Id(self.sets),
        ]);
        self.add(NfTablesMessage::NewSet(SetMessage { attributes }));
        for some in elements.into_iter().map(ListAttribute::Element).collect::<Vec<_>>().chunks(ELEMENTS_A_MESSAGE) {
            let (table, set) = (SetElementList::Table(self.name.into()), SetElementList::Set(name.clone()));
            let attributes = vec![table, set, SetElementList::Elements(some.to_vec())];
            self.add(NfTablesMessage::NewSetElement(SetElementMessage { attributes }));
        }
        name
    }

    fn add(&mut self, message: NfTablesMessage) {
        self.batch.extend(encode(message, NLM_F_CREATE));
    }

    fn message(&self) -> TableMessage {
        TableMessage { attributes: vec![TableAttribute::Name(self.name.into())] }
    }
}

/// The next address, unless it is the last of its family.
pub fn after(address: IpAddr) -> Option<IpAddr> {
    match address {
        IpAddr::V4(address) => address.to_bits().checked_add(1).map(|bits| IpAddr::V4(bits.into())),
        IpAddr::V6(address) => address.to_bits().checked_add(1).map(|bits| IpAddr::V6(bits.into())),
    }
}

impl Verdict {
    pub fn step(&self) -> Step {
        vec![Expressions::Immediate(vec![
            Immediate::DestinationRegister(Register::Verdict),
            Immediate::Data(self.data()),
        ])]
    }

    fn data(&self) -> DataAttribute {
        use netlink_packet_netfilter::nftables::Verdict::{Jump, Other};
        DataAttribute::Verdict(match self {
            Self::Drop => vec![VerdictAttribute::Code(Other(0))],
            Self::Accept => vec![VerdictAttribute::Code(Other(1))],
            Self::Jump(chain) => vec![VerdictAttribute::Code(Jump), VerdictAttribute::Chain(chain.clone())],
        })
    }
}

pub fn of_family(family: Family) -> Step {
    vec![meta(MetaKey::Nfproto), compare(Operator::Equal, &[family.protocol().into()])]
}

pub fn of_protocol(protocol: u8) -> Step {
    vec![meta(MetaKey::L4Proto), compare(Operator::Equal, &[protocol])]
}

/// After [`of_protocol`].
pub fn to_ports(first: u16, last: u16) -> Step {
    let bounds = [(Operator::GreatherThanEqual, first), (Operator::LessThanEqual, last)];
    [load(TRANSPORT_HEADER, 2, 2)]
        .into_iter()
        .chain(bounds.map(|(test, port)| compare(test, &port.to_be_bytes())))
        .collect()
}

/// After [`of_protocol`].
pub fn from_port(port: u16) -> Step {
    vec![load(TRANSPORT_HEADER, 0, 2), compare(Operator::Equal, &port.to_be_bytes())]
}

/// After [`of_family`], like the next two.
pub fn among(family: Family, address: Address, set: &str) -> Step {
    look_up(family, address, set, None)
}

pub fn not_among(family: Family, address: Address, set: &str) -> Step {
    look_up(family, address, set, Some(Lookup::Flags(NOT_IN_SET)))
}

pub fn verdict_by(family: Family, address: Address, map: &str) -> Step {
    look_up(family, address, map, Some(Lookup::DestinationRegister(Register::Verdict)))
}

/// `ct state established,related`
pub fn of_known_connection() -> Step {
    let (register, state) = ((1, 1), (2, 0));
    let mask = masked(ESTABLISHED_OR_RELATED.to_ne_bytes().into());
    vec![numbered("ct", &[register, state]), mask, compare(Operator::NotEqual, &[0; 4])]
}

/// In a table of the range's family.
pub fn within(address: Address, range: IpNet) -> Step {
    let loaded = load_address(Family::of(range.addr()), address);
    vec![loaded, masked(octets(range.netmask())), compare(Operator::Equal, &octets(range.network()))]
}

fn masked(mask: Vec<u8>) -> Expressions {
    Expressions::Bitwise(vec![
        Bitwise::SourceRegister(Register::Reg1),
        Bitwise::DestinationRegister(Register::Reg1),
        Bitwise::Length(mask.len().try_into().unwrap_or_default()),
        Bitwise::Xor(DataAttribute::Value(vec![0; mask.len()])),
        Bitwise::Mask(DataAttribute::Value(mask)),
    ])
}

/// `iifname PREFIX*`
pub fn from_interface(prefix: &str) -> Step {
    vec![meta(MetaKey::Iifname), compare(Operator::Equal, prefix.as_bytes())]
}

/// `fib saddr . iif oif missing`: an answer to its source would not leave by the interface that it came in on.
pub fn with_forged_source() -> Step {
    let (register, interface, source_and_input) = ((1, 1), (2, 1), (3, 0b1001));
    vec![numbered("fib", &[register, interface, source_and_input]), compare(Operator::Equal, &[0; 4])]
}

/// `fib daddr type local`
pub fn to_this_node() -> Step {
    let (register, kind_of_address, destination) = ((1, 1), (2, 3), (3, 0b10));
    let kind = numbered("fib", &[register, kind_of_address, destination]);
    vec![kind, compare(Operator::Equal, &LOCAL_ADDRESS.to_ne_bytes())]
}

/// The number of a protocol, by its name in Kubernetes.
pub fn protocol_number(name: Option<&str>) -> u8 {
    match name {
        Some("UDP") => 17,
        Some("SCTP") => 132,
        _ => 6,
    }
}

/// For an expression that the crate does not know: the number and the value of each attribute.
fn numbered(name: &str, attributes: &[(u16, u32)]) -> Expressions {
    let attributes = attributes.iter().map(|(kind, value)| DefaultNla::new(*kind, value.to_be_bytes().into()));
    Expressions::Other { expression_type: name.into(), attributes: attributes.collect() }
}

fn look_up(family: Family, address: Address, set: &str, more: Option<Lookup>) -> Step {
    let lookup = [Lookup::Set(set.into()), Lookup::SourceRegister(Register::Reg1)].into_iter().chain(more);
    vec![load_address(family, address), Expressions::Lookup(lookup.collect())]
}

fn load_address(family: Family, address: Address) -> Expressions {
    let (source, length) = (if family == Family::V4 { 12 } else { 8 }, family.length());
    match address {
        Address::Source => load(NETWORK_HEADER, source, length),
        Address::Destination => load(NETWORK_HEADER, source + length, length),
        Address::Both => load(NETWORK_HEADER, source, 2 * length),
    }
}

fn meta(key: MetaKey) -> Expressions {
    Expressions::Meta(vec![Meta::Key(key), Meta::DestinationRegister(Register::Reg1)])
}

fn load(header: u32, offset: u32, length: u32) -> Expressions {
    let into = Payload::DestinationRegister(Register::Reg1);
    Expressions::Payload(vec![into, Payload::Base(header), Payload::Offset(offset), Payload::Len(length)])
}

fn compare(test: Operator, value: &[u8]) -> Expressions {
    Expressions::Cmp(vec![
        Cmp::SourceRegister(Register::Reg1),
        Cmp::Op(test),
        Cmp::Data(DataAttribute::Value(value.into())),
    ])
}

fn key(octets: Vec<u8>) -> SetElementAttribute {
    SetElementAttribute::Key(DataAttribute::Value(octets))
}

fn rules_of(table: &str, chain: &str) -> RuleMessage {
    RuleMessage { attributes: vec![RuleAttribute::Table(table.into()), RuleAttribute::Chain(chain.into())] }
}

fn encode(message: impl Into<NetfilterMessageInner>, flags: u16) -> Vec<u8> {
    encode_for(NetfilterProtoFamily::Inet, message, flags)
}

fn encode_for(family: NetfilterProtoFamily, message: impl Into<NetfilterMessageInner>, flags: u16) -> Vec<u8> {
    let header = NetfilterHeader::new(family, 0, NFTABLES_SUBSYSTEM);
    let mut message = NetlinkMessage::from(NetfilterMessage::new(header, message));
    message.header.flags = NLM_F_REQUEST | flags;
    message.finalize();
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    bytes
}

/// Returns the answers that it can read. The kernel has answered by the time that `send` returns, so nothing is waited for.
fn exchange(request: &[u8]) -> std::io::Result<Vec<NfTablesMessage>> {
    let socket = Socket::new(NETLINK_NETFILTER)?;
    // A batch must fit in the buffer. In a user namespace, the kernel allows only so much.
    let room = request.len().max(64 << 10);
    setsockopt(&socket, SndBufForce, &room).or_else(|_| setsockopt(&socket, SndBuf, &room))?;
    socket.send_to(request, &SocketAddr::new(0, 0), 0)?;
    let mut messages = Vec::new();
    loop {
        let mut answers = Vec::with_capacity(64 << 10);
        match socket.recv(&mut answers, libc::MSG_DONTWAIT) {
            Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => return Ok(messages),
            outcome => outcome?,
        };
        let mut rest = &answers[..];
        while let Ok(answer) = NetlinkBuffer::new_checked(rest) {
            let code = answer.payload().first_chunk().map_or(0, |code| i32::from_ne_bytes(*code));
            if i32::from(answer.message_type()) == libc::NLMSG_ERROR && code != 0 {
                return Err(std::io::Error::from_raw_os_error(-code));
            }
            if let Ok(NetlinkPayload::InnerMessage(NetfilterMessage {
                inner: NetfilterMessageInner::NfTables(message),
                ..
            })) = NetlinkMessage::deserialize(&rest[..answer.length() as usize]).map(|it| it.payload)
            {
                messages.push(message);
            }
            rest = rest.get((answer.length() as usize).next_multiple_of(4)..).unwrap_or_default();
        }
    }
}
