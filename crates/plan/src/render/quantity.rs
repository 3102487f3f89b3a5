//! Amounts of memory and storage, as Kubernetes writes them.

#[expect(clippy::cast_possible_truncation, reason = "it saturates, and a fraction is not wanted")]
pub fn mebibytes(quantity: &str) -> Option<i64> {
    Some((value(quantity)? / 1_048_576.0) as i64)
}

/// In bytes, cores or pieces.
pub fn value(quantity: &str) -> Option<f64> {
    let scaled = [1, 2, 3, 4, 5, 6].into_iter().zip(["K", "M", "G", "T", "P", "E"]).find_map(|(power, letter)| {
        let binary = quantity.strip_suffix('i').and_then(|rest| rest.strip_suffix(letter));
        let decimal = || quantity.strip_suffix(if power == 1 { "k" } else { letter });
        binary.map(|number| (number, 1024_f64.powi(power))).or_else(|| Some((decimal()?, 1000_f64.powi(power))))
    });
    // The API server writes 1.1Gi in thousandths of a byte.
    let fraction = || {
        [('m', 1e-3), ('u', 1e-6), ('n', 1e-9)]
            .into_iter()
            .find_map(|(letter, unit)| Some((quantity.strip_suffix(letter)?, unit)))
    };
    let (number, unit) = scaled.or_else(fraction).unwrap_or((quantity, 1.0));
    Some(number.parse::<f64>().ok()? * unit)
}

/// In the same unit.
pub fn times(quantity: &str, factor: i32) -> String {
    let number = quantity.trim_end_matches(char::is_alphabetic);
    let product = number.parse::<f64>().unwrap_or_default() * f64::from(factor);
    format!("{}{}", (product * 1000.0).round() / 1000.0, &quantity[number.len()..])
}

/// Never below zero. It is written as the API server would write it, with a binary unit if `quantity` has one.
#[expect(clippy::cast_possible_truncation, reason = "it is rounded first, and saturates")]
pub fn minus(quantity: &str, amount: f64) -> String {
    let thousandths = ((value(quantity).unwrap_or_default() - amount).max(0.0) * 1000.0).round() as i128;
    let (base, units) = if quantity.ends_with('i') && thousandths % 1_024_000 == 0 {
        (1024, ["", "Ki", "Mi", "Gi", "Ti", "Pi"])
    } else {
        (1000, ["", "k", "M", "G", "T", "P"])
    };
    let sizes = (0..).zip(units).map(|(power, unit)| (1000 * i128::pow(base, power), unit));
    match sizes.take_while(|(size, _)| thousandths % size == 0).last() {
        _ if thousandths == 0 => "0".into(),
        Some((size, unit)) => format!("{}{unit}", thousandths / size),
        None => format!("{thousandths}m"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_notation_is_read() {
        let read = ["2Gi", "1.5Gi", "1G", "1e9", "1048576", "1181116006400m", "lots"].map(mebibytes);
        assert_eq!(read, [Some(2048), Some(1536), Some(953), Some(953), Some(1), Some(1126), None]);
        assert_eq!(["1.1Gi", "500m", "7"].map(|it| times(it, 3)), ["3.3Gi", "1500m", "21"]);
        let left = [("2Gi", "512Mi"), ("2Gi", "1Gi"), ("1Ki", "24"), ("4", "150m"), ("2k", "1k"), ("3", "4")];
        assert_eq!(
            left.map(|(all, used)| minus(all, value(used).unwrap())),
            ["1536Mi", "1Gi", "1k", "3850m", "1k", "0"]
        );
    }
}
