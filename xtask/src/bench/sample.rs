//! What a row's rounds say together.

/// One figure from each round, in order of size.
pub struct Sample(Vec<f64>);

impl Sample {
    pub fn new(figures: impl IntoIterator<Item = f64>) -> Self {
        let mut figures = Vec::from_iter(figures);
        figures.sort_by(f64::total_cmp);
        Self(figures)
    }

    pub fn median(&self) -> f64 {
        let [below, above] = self.without((self.0.len() - 1) / 2);
        f64::midpoint(below, above)
    }

    pub fn range(&self) -> [f64; 2] {
        self.without(0)
    }

    /// Where the median of endless rounds lies, with 95% confidence by the sign test. It takes six rounds.
    pub fn interval(&self) -> Option<[f64; 2]> {
        let rounds = self.0.len();
        // The chance that exactly `below` rounds fall below that median, and that no more do.
        let (mut log_chance, mut tail) = (rounds as f64 * 0.5_f64.ln(), 0.0);
        let unlikely = (0..rounds).take_while(|&below| {
            tail += log_chance.exp();
            log_chance += ((rounds - below) as f64 / (below + 1) as f64).ln();
            tail <= 0.025
        });
        unlikely.last().map(|outer| self.without(outer))
    }

    /// The two ends, once `outer` figures are left off each.
    fn without(&self, outer: usize) -> [f64; 2] {
        [self.0[outer], self.0[self.0.len() - 1 - outer]]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_interval_has_the_ranks_of_the_binomial_tables() {
        let ranks = |rounds: u32| Sample::new((1..=rounds).rev().map(f64::from));
        let intervals = [5, 6, 9, 20, 100].map(|rounds| ranks(rounds).interval());
        assert_eq!(intervals, [None, Some([1., 6.]), Some([2., 8.]), Some([6., 15.]), Some([40., 61.])]);
        assert_eq!([ranks(5).median(), ranks(6).median()], [3., 3.5]);
    }
}
