//! Division by a number that the host knows, as a multiplication. A GPU has no integer divider.

/// A divisor of numbers whose top bit is clear.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Divisor<U> {
    value: U,
    multiplier: U,
    shift: u32,
}

macro_rules! divisors {
    ($($unsigned:ty, $double:ty;)+) => {$(
        impl Default for Divisor<$unsigned> {
            fn default() -> Self {
                Self::new(1)
            }
        }

        impl Divisor<$unsigned> {
            /// The top bit of `value` is clear. Zero, which only an empty tensor has, counts as one.
            pub fn new(value: $unsigned) -> Self {
                let value = value.max(1);
                let shift = value.next_power_of_two().ilog2();
                let excess = ((1 << shift) - value as $double) << <$unsigned>::BITS;
                Self { value, multiplier: (excess / value as $double) as $unsigned + 1, shift }
            }

            /// The number divided by.
            pub fn value(self) -> $unsigned {
                self.value
            }

            /// The base-2 logarithm of the number divided by, rounded up.
            pub fn log2(self) -> u32 {
                self.shift
            }

            /// The quotient and the remainder.
            pub fn div_rem(self, number: $unsigned) -> ($unsigned, $unsigned) {
                let high = ((number as $double * self.multiplier as $double) >> <$unsigned>::BITS) as $unsigned;
                let quotient = (high + number) >> self.shift;
                (quotient, number - quotient * self.value)
            }
        }
    )+};
}

divisors! {
    u32, u64;
    usize, u128;
}

#[cfg(test)]
mod tests {
    use super::Divisor;

    #[test]
    fn agrees_with_division_around_every_power_of_two() {
        let numbers = || {
            (0..63).flat_map(|bit| {
                [(1usize << bit) - 1, 1 << bit, (1 << bit) + 1, (2 << bit) - 1, (5 << bit.min(60)) / 3]
            })
        };
        for divisor in numbers().filter(|&divisor| divisor > 0) {
            for number in numbers() {
                assert_eq!(
                    Divisor::<usize>::new(divisor).div_rem(number),
                    (number / divisor, number % divisor)
                );
                if number.max(divisor) < 1 << 31 {
                    let (number, divisor) = (number as u32, divisor as u32);
                    assert_eq!(
                        Divisor::<u32>::new(divisor).div_rem(number),
                        (number / divisor, number % divisor)
                    );
                }
            }
        }
    }
}
