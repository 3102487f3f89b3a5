//! A chain of iptables, in which Berth knows its own rules by their comments.

use netlink_packet_netfilter::nftables::{ChainAttribute, ChainMessage, NfTablesMessage, RuleAttribute, RuleMessage};
use netlink_packet_netfilter::none::ControlMessage;
use rtnetlink::packet_core::{NLM_F_APPEND, NLM_F_CREATE, NLM_F_DUMP};

use super::{Family, Step, encode, encode_for, exchange, rules_of};

const DROP: u32 = 0;
const COMMENT_TYPE: u8 = 0;

pub struct ForeignChain {
    family: Family,
    table: &'static str,
    name: &'static str,
    /// Its policy.
    pub drops: bool,
}

impl ForeignChain {
    pub fn find(family: Family, table: &'static str, name: &'static str) -> Option<Self> {
        let attributes = vec![ChainAttribute::Table(table.into()), ChainAttribute::Name(name.into())];
        let request = encode_for(family.protocol(), NfTablesMessage::GetChain(ChainMessage { attributes }), 0);
        let NfTablesMessage::NewChain(found) = exchange(&request).ok()?.pop()? else { return None };
        Some(Self { family, table, name, drops: found.attributes.contains(&ChainAttribute::Policy(DROP)) })
    }

    /// Replaces the rules whose comments begin with `mark` by `wanted` at its end, unless their comments are the same.
    pub fn keep(&self, mark: &str, wanted: &[(String, Step)]) -> std::io::Result<()> {
        let (family, rule) = (self.family.protocol(), rules_of(self.table, self.name));
        let found = exchange(&encode_for(family, NfTablesMessage::GetRule(rule.clone()), NLM_F_DUMP))?;
        let own: Vec<_> = found.into_iter().filter_map(|rule| commented(rule, mark)).collect();
        if own.iter().map(|(_, comment)| comment).eq(wanted.iter().map(|(comment, _)| comment)) {
            return Ok(());
        }
        let with = |more: Vec<RuleAttribute>| RuleMessage { attributes: [rule.attributes.clone(), more].concat() };
        let mut batch = encode(ControlMessage::BatchBegin, 0);
        for (handle, _) in own {
            batch.extend(encode_for(family, NfTablesMessage::DeleteRule(with(vec![RuleAttribute::Handle(handle)])), 0));
        }
        for (comment, steps) in wanted {
            let length = u8::try_from(comment.len() + 1).map_err(std::io::Error::other)?;
            let comment = RuleAttribute::UserData([&[COMMENT_TYPE, length], comment.as_bytes(), &[0]].concat());
            let steps = RuleAttribute::Expressions(steps.iter().cloned().map(Into::into).collect());
            let message = NfTablesMessage::NewRule(with(vec![steps, comment]));
            batch.extend(encode_for(family, message, NLM_F_CREATE | NLM_F_APPEND));
        }
        batch.extend(encode(ControlMessage::BatchEnd, 0));
        exchange(&batch).map(drop)
    }
}

/// A rule's handle, and its comment if that begins with `mark`. `iptables-restore` moves comments from the rule's data into a match.
fn commented(message: NfTablesMessage, mark: &str) -> Option<(u64, String)> {
    let NfTablesMessage::NewRule(rule) = &message else { return None };
    let handle =
        rule.attributes.iter().find_map(|it| if let RuleAttribute::Handle(it) = it { Some(*it) } else { None })?;
    let bytes = encode(message, 0);
    let start = bytes.windows(mark.len()).position(|window| window == mark.as_bytes())?;
    Some((handle, std::ffi::CStr::from_bytes_until_nul(&bytes[start..]).ok()?.to_str().ok()?.into()))
}
