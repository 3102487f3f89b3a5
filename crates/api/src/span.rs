//! Lengths of time in a spec.

use jiff::SignedDuration;

checked_string! {
    /// A length of time in hours, minutes and seconds, such as 90s, 30m or 1h30m.
    Span, 24,
    "self.matches('^([0-9]{1,6}h)?([0-9]{1,6}m)?([0-9]{1,6}s)?$') && self.matches('[1-9]')"
        => "must be a length of time above zero in h, m and s, such as 90s, 30m or 24h"
}

impl Span {
    /// Zero for text that the API server would have refused.
    pub fn duration(&self) -> SignedDuration {
        self.parse().unwrap_or_default()
    }
}

impl From<SignedDuration> for Span {
    fn from(duration: SignedDuration) -> Self {
        let seconds = duration.as_secs();
        let parts = [(seconds / 3600, 'h'), (seconds / 60 % 60, 'm'), (seconds % 60, 's')];
        Self(
            parts
                .iter()
                .filter(|(count, _)| *count > 0)
                .map(|(count, unit)| format!("{count}{unit}"))
                .collect::<Vec<_>>()
                .concat(),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn survives_a_round_trip() {
        let span = Span::from(SignedDuration::from_secs(90_061));
        assert_eq!(&*span, "25h1m1s");
        assert_eq!(span.duration().as_secs(), 90_061);
    }
}
