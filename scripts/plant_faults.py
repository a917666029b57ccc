"""Plants privacy faults, one at a time in a copy of the package, and prints what catches each.

It exits 1 if a fault gets past its checks, or if a check fails on the code as it is.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import click

ROOT = Path(__file__).parents[1]
_FAILURES = "(AssertionError|assert |Failed: DID NOT RAISE|ExceptionGroup: Hypothesis)"


@dataclass(frozen=True)
class Fault:
    """In `file`, each key of `edits` becomes its value. `check` is an audit or a test."""

    name: str
    file: str
    edits: dict[str, str]
    check: str

    def planted(self) -> str:
        text = (ROOT / "dpads" / self.file).read_text()
        for old, new in self.edits.items():
            if text.count(old) != 1:
                raise click.ClickException(f"{self.file} no longer has {old!r} once.")
            text = text.replace(old, new)
        return text


def for_free(sums: str, share: str) -> str:
    """Code that takes a share of a copy of these sums' budget."""
    return f"{sums}._over({sums}._shards, __import__('copy').copy({sums}.budget).take({share}))"


EXACT_POSITIVES = "self._sums._shards.sum(lambda shard: shard.rows.labels.sum())"
HALF_THE_NOISE = {"radius *= np.float32(stddev)": "radius *= np.float32(stddev / 2)"}
FAULTS = [
    Fault("half the noise in DP-SGD", "privacy/randomness.py", HALF_THE_NOISE, "audit dp-sgd"),
    Fault(
        "a recurrent layer's norm without its second kernel",
        "neural/clipping/rules/recurrent.py",
        {"squared_norms(), of_state, of_bias)": "squared_norms(), 0 * of_state, of_bias)"},
        "tests/neural/test_any_layer.py -k gru",
    ),
    Fault(
        "a table of positions that is clipped by one of them",
        "neural/clipping/rules/positions.py",
        {"tf.repeat(self.ids[None],": "tf.repeat(0 * self.ids[None],"},
        "tests/neural/test_any_layer.py -k positions",
    ),
    Fault(
        "a vocabulary that is adapted to a sensitive column",
        "neural/input_checks.py",
        {"own and own <= public": "own"},
        "tests/neural/test_raw_inputs.py -k sensitive_column",
    ),
    Fault(
        "a user's id that is hidden only in its encoded form",
        "data/schema.py",
        {"strict=True), *raw):": "strict=True),):"},
        "tests/neural/test_raw_inputs.py -k hidden",
    ),
    Fault(
        "made-up rows without a vocabulary's words",
        "models/made_up.py",
        {"[known] if known else": "[] if known else"},
        "tests/neural/test_raw_inputs.py -k behind",
    ),
    Fault(
        "a vector whose features have signs",
        "linear/vectors.py",
        {"np.abs(vectors) / roots": "vectors / roots", " + (vectors < 0)": " + 0 * (vectors < 0)"},
        "tests/test_vectors.py -k neighbour",
    ),
    Fault(
        "a headroom that lengthens a gradient",
        "neural/clipping/engines.py",
        {"norms * tf.maximum(headroom, 1.0)": "norms * headroom"},
        "tests/neural/test_calibration.py -k mean_zero",
    ),
    Fault(
        "each Laplace sum spends the whole epsilon",
        "neural/calibration.py",
        {"/ (share * self.event.epsilon)": "/ self.event.epsilon"},
        "tests/neural/test_calibration.py -k spend_their",
    ),
    Fault(
        "a Laplace sum that bounds a row, not a user",
        "neural/calibration.py",
        {"scale = self.most_rows * change": "scale = change"},
        "tests/neural/test_calibration.py -k spend_their",
    ),
    Fault(
        "a step that serves both sums of a calibration",
        "neural/calibration.py",
        {"self.plan.sloping[self._histogram_steps :]": "self.plan.sloping"},
        "tests/neural/test_calibration.py -k taken_once",
    ),
    Fault(
        "tables that are fitted on the labels",
        "models/public_values.py",
        {"block.public[:, spans": "block.public[block.labels > 0, spans"},
        "tests/models/test_tables.py -k public_columns_alone",
    ),
    Fault(
        "half the noise in the linear fit",
        "privacy/randomness.py",
        {"noise = stddev * self._fine": "noise = stddev / 2 * self._fine"},
        "audit hybrid-plus --canaries 4096",
    ),
    Fault(
        "half the noise in an evaluation",
        "evaluation/noisy.py",
        {"GaussianBudget(mu /": "GaussianBudget(2 * mu /"},
        "audit evaluation --canaries 2048",
    ),
    Fault(
        "half the noise in a discovery",
        "privacy/prefix_trie.py",
        {"holdings.votes(cells, size), 1, share": "holdings.votes(cells, size), 0.5, share"},
        "audit vocabulary --canaries 2048",
    ),
    Fault(
        "a refresh that reads the labels' mean without noise",
        "linear/refresh.py",
        {
            "labels, shift, min(": "labels, shift + "
            "sums._shards.sum(lambda shard: np.nanmean(shard.rows.labels)), min("
        },
        "tests/linear/test_refresh.py -k neighbour",
    ),
    Fault(
        "a refresh that is known by its unchanged weights",
        "methods/calibration.py",
        {"run.settings |= settings": "pass"},
        "tests/commands/test_calibrate.py -k both_count",
    ),
    Fault(
        "a dropped public column protected by a later warm start",
        "methods/warm_start.py",
        {"in total.once_public:": "in ():"},
        "tests/linear/test_changed_columns.py -k never_comes_back",
    ),
    Fault(
        "a dropped public column protected by the budget",
        "runs/charge.py",
        {"dict.fromkeys(self.statement.once_public,": "dict.fromkeys((),"},
        "tests/linear/test_changed_columns.py -k never_comes_back",
    ),
    Fault(
        "no noise on untouched rows",
        "neural/noise.py",
        {"normals), owed.deviation": "0 * normals), owed.deviation"},
        "tests/neural/test_dp_sgd.py -k no_example_touches",
    ),
    Fault(
        "no clipping",
        "neural/phases/dp_sgd.py",
        {"clip_norm.assign(plan.clip_norm)": "clip_norm.assign(1e9)"},
        "audit dp-sgd",
    ),
    Fault(
        "clipping by tensor",
        "neural/clipping/engines.py",
        {  # Only in training, whose clip norm is a variable: the check before it would refuse.
            "rule.sums(factors)": "rule.sums(self.clip_norm / tf.maximum("
            "sum(rule.squared_norms().values()) ** 0.5, self.clip_norm) "
            "if tf.is_tensor(self.clip_norm) else factors)"
        },
        "audit dp-sgd",
    ),
    Fault(
        "labels redrawn each epoch",
        "neural/phases/plain.py",
        {
            "(take_batch(table, rows, linear=linear) for rows in samples)": (
                "(take_batch(self._labelled(key.derive(n // schedule.steps_per_epoch)), rows) "
                "for n, rows in enumerate(samples))"
            )
        },
        "audit rr --epsilon 1",
    ),
    Fault(
        "shuffling for Poisson",
        "privacy/samplers.py",
        {
            'return key.derive("sample", step).subset(units, self.sampling_rate)': (
                "epoch, batch = divmod(step, count := round(1 / self.sampling_rate))\n"
                "        return key.derive(epoch).generator().permutation(units)[batch::count]"
            )
        },
        "tests/neural/test_dp_sgd.py -k poisson_samples",
    ),
    Fault(
        "a step's noise used again after a resume",
        "neural/phases/dp_sgd.py",
        {"self._draw(key, index) for": "self._draw(key, index - done) for"},
        "tests/neural/test_resume.py -k ends_where",
    ),
    Fault(
        "minimum separation off by one",
        "privacy/samplers.py",
        {"= index + 1 + min(": "= index + min("},
        "tests/privacy/test_round_plan.py -k timer_enforces",
    ),
    Fault(
        "a sensitive column reaching phase 1",
        "neural/phases/label_dp.py",
        {
            "(graphs, public_only, schedule)": "(graphs, table, schedule)",
            "def _losses(": "def _unused(",
        },
        "tests/neural/test_hybrid.py -k never_sees",
    ),
    Fault(
        "an old epsilon on changed weights",
        "runs/released/base.py",
        {"if self._stated_digest == self._digest():": "if True:"},
        "tests/runs/test_released.py -k changed_weights",
    ),
    Fault(
        "seeded runs sharing their Poisson samples",
        "federated/rounds.py",
        {"return key.derive(*self._other_inputs)": "return key"},
        "tests/federated/test_seeds.py -k other_data",
    ),
    Fault(
        "examples drawn by the number of cores",
        "federated/rounds.py",
        {"self._draws_by_pack = False": "self._draws_by_pack = True"},
        "tests/federated/test_seeds.py -k number_of_cores",
    ),
    Fault(
        "releases with equal weights counted once",
        "privacy/statements/lineage.py",
        {"(name or run, json.dumps(history))": '(name or run, "")'},
        "tests/runs/test_released.py -k equal_weights",
    ),
    Fault(
        "a resume that is charged again",
        "runs/charge.py",
        {'charge.id = record["id"]': "pass"},
        "tests/runs/test_budget.py -k once_if_resumed",
    ),
    Fault(
        "a period that leaves out its last day",
        "privacy/accounting/composition.py",
        {"time <= timed[n].end": "time < timed[n].end"},
        "tests/privacy/test_joint.py -k every_time",
    ),
    Fault(
        "a budget that vouches for a column which a run made public",
        "runs/budget.py",
        {"        self._require_same_roles(entries, new)\n": ""},
        "tests/runs/test_budget.py -k one_role",
    ),
    Fault(
        "a Renyi divergence for add-remove, of a replace-one run",
        "privacy/accounting/renyi.py",
        {"other = -1 if adjacency == Adjacency.REPLACE_ONE else 0": "other = 0"},
        "tests/privacy/test_renyi.py -k quadrature",
    ),
    Fault(
        "a Renyi divergence in the better direction",
        "privacy/accounting/renyi.py",
        {"max(both_directions)": "min(both_directions)"},
        "tests/privacy/test_renyi.py -k dp_accounting",
    ),
    Fault(
        "a Renyi filter with all of delta beside the others",
        "privacy/accounting/filter.py",
        {"(1 - _RENYI_SLACK) * self.renyi_share * self.delta": "(1 - _RENYI_SLACK) * self.delta"},
        "tests/privacy/test_renyi.py -k worst_choice",
    ),
    Fault(
        "other filters beside a Renyi filter that has all of delta",
        "privacy/accounting/filter.py",
        {"if by_renyi > self.epsilon:": "if False:"},
        "tests/privacy/test_renyi.py -k worst_choice",
    ),
    Fault(
        "a filter settled after an earlier run's result",
        "runs/budget.py",
        {"if any(entry.is_ancestor for entry in new):": "if False:"},
        "tests/runs/test_budget_filter.py -k ancestor",
    ),
    Fault(
        "a restored budget that forgets a parent",
        "runs/budget.py",
        {"        budget.require_charged(earlier, name)": "        pass"},
        "tests/runs/test_budget.py -k restored_copy",
    ),
    Fault(
        "a budgeted run continued outside its budget",
        "runs/budget.py",
        {"if budgets and source is None:": "if False:"},
        "tests/runs/test_budget.py -k only_if_asked",
    ),
    Fault(
        "periods that the statement does not mention",
        "runs/budget.py",
        {"lines.append(BUDGET_PERIODS)": "pass"},
        "tests/runs/test_budget.py -k rests_on",
    ),
    Fault(
        "a sum's last bits left beside its noise",
        "privacy/randomness.py",
        {"return np.round(noisy / step) * step": "return noisy"},
        "tests/privacy/test_randomness.py -k last_bits",
    ),
    Fault(
        "a user's week charged only from a run's first row to its last",
        "runs/charge.py",
        {"*unit.periods.widened(start, end)": "float(start), float(end)"},
        "tests/runs/test_units.py -k share_one",
    ),
    Fault(
        "periods that start at the log's first row",
        "data/selection.py",
        {"numbers(np.asarray(table.times))": "numbers(table.times - np.min(table.times))"},
        "tests/runs/test_units.py -k calendar",
    ),
    Fault(
        "periods of other lengths composed",
        "privacy/units.py",
        {'f"{self.periods} {USER_PERIOD}"': 'f"7d {USER_PERIOD}"'},
        "tests/runs/test_units.py -k other_periods",
    ),
    Fault(
        "a heavy user who counts in full in an evaluation",
        "evaluation/balance.py",
        {"most_rows / sizes, 1.0)": "1.0, 1.0)"},
        "tests/runs/test_units.py -k 10000_rows",
    ),
    Fault(
        "a heavy user who counts in full in a tuning's scores",
        "sweeps/tuning.py",
        {"scored = replace(scored, balance=balance)": "pass"},
        "tests/runs/test_units.py -k scored_alone",
    ),
    Fault(
        "slices that cost nothing",
        "evaluation/evaluate.py",
        {"rest / math.sqrt(2) if by": "rest if by"},
        "tests/evaluation/test_evaluate.py -k stated_mu",
    ),
    Fault(
        "figures by id and period that cost nothing",
        "evaluation/evaluate.py",
        {"math.sqrt(1 - _BREAKDOWN_SHARE)": "1.0"},
        "tests/evaluation/test_breakdowns.py -k stated_mu",
    ),
    Fault(
        "private figures by the ids that training saw",
        "evaluation/evaluate.py",
        {"KnownIds.of_release(run, ": "KnownIds.of_training(run) or (run, "},
        "tests/evaluation/test_breakdowns.py -k public_facts",
    ),
    Fault(
        "trials that cost nothing",
        "sweeps/tuning.py",
        {"1 - self.length * (self._trial_share + self._score_share)": "1.0"},
        "tests/sweeps/test_tuning.py -k good_setting",
    ),
    Fault(
        "a limit that follows the largest device",
        "federated/graphs.py",
        {
            "self._work = work\n": "self._work = LocalWork(work.epochs, work.batch_size, "
            "min(work.max_examples, int(population.sizes.max())))\n"
        },
        "tests/federated/test_rounds.py -k does_not_reach",
    ),
    Fault(
        "a user's gradient not clipped in the linear fit",
        "linear/user_clip.py",
        {"1 / max(sizes[user], 1)": "1.0"},
        "tests/linear/test_users.py -k ten_thousand",
    ),
    Fault(
        "a user's clip whose radii leave two users more than 1 apart",
        "linear/user_sums.py",
        {"math.sqrt(2) * math.hypot(": "1.2 * math.hypot("},
        "tests/linear/test_users.py -k at_most_1_apart",
    ),
    Fault(
        "a heavy user's rows counted past the cap",
        "linear/by_row.py",
        {"shard.weights * self.cap.factors(user_sizes(shard))[shard.owners]": "shard.weights"},
        "tests/linear/test_users.py -k ten_thousand",
    ),
    Fault(
        "a user who pays for one part of a timed fit, and is in all",
        "linear/user_sums.py",
        {"share / sum(shares) for": "share for"},
        "tests/linear/test_users.py -k ten_thousand",
    ),
    Fault(
        "a user's small sums not clipped",
        "linear/user_sums.py",
        {"np.linalg.norm(by_user, axis=1)": "0 * by_user[:, 0]"},
        "tests/linear/test_users.py -k small_sums",
    ),
    Fault(
        "the offsets' rule learned outside the budget",
        "methods/linear_stages.py",
        {"budget.take(budget.remaining)": "GaussianBudget(budget.mu, budget.next_key())"},
        "tests/linear/test_privacy.py -k add_up",
    ),
    Fault(
        "a row's gradient not clipped in the linear fit",
        "linear/by_row.py",
        {"common = 1 / np.maximum(public + cut, 1)": "common = np.ones_like(cut)"},
        "tests/linear/test_privacy.py -k moves_no_sum",
    ),
    Fault(
        "a row's whole norm for its sensitive features",
        "linear/by_row.py",
        {"if room < 1:": "if room < 0:"},
        "tests/linear/test_privacy.py -k no_two_rows",
    ),
    Fault(
        "earlier rows that pay for the last fit in full",
        "linear/sums.py",
        {"(shard), 1, ceiling)": "(shard), 1, 1)"},
        "tests/linear/test_privacy.py -k any_age",
    ),
    Fault(
        "the latest rows in the fit that they check",
        "linear/sums.py",
        {"1.0 * ~timeline.is_latest(shard)": "np.ones(len(shard))"},
        "tests/linear/test_privacy.py -k any_age",
    ),
    Fault(
        "exposures summed without the rows' weights",
        "linear/sums.py",
        {"by_row.weights(shard.public) @ clipped": "clipped.sum()"},
        "tests/linear/test_privacy.py -k by_its_weight",
    ),
    Fault(
        "a check that does not bound a row's terms",
        "linear/sums.py",
        {"factors *= counted[own]": "factors = counted[own]"},
        "tests/linear/test_privacy.py -k a_checks_sums",
    ),
    Fault(
        "one seed's noise on a tuning's scores at other times",
        "sweeps/tuning.py",
        {"rows.whole.times_digest + rows.trials.times_digest": '""'},
        "tests/linear/test_privacy.py -k tuning_of_other",
    ),
    Fault(
        "one seed's noise on a tuning's trials of other rows",
        "sweeps/tuning.py",
        {"rows.trials.train.digest()": '""'},
        "tests/linear/test_privacy.py -k only_the_trials",
    ),
    Fault(
        "a private evaluation of a model that mixes rows",
        "evaluation/evaluate.py",
        {"scorer.require_separate_rows()": "pass"},
        "tests/neural/test_refusals.py -k only_where_it_predicts",
    ),
    Fault(
        "a copy of a file that passes by its times",
        "methods/rows.py",
        {", uncompared=public_time(schema)": ""},
        "tests/linear/test_privacy.py -k whatever_its_times",
    ),
    Fault(
        "the same log as disjoint, under other columns",
        "runs/parent.py",
        {"> _TELLING_BYTES": "< 0"},
        "tests/linear/test_changed_columns.py -k not_disjoint",
    ),
    Fault(
        "a model that mixes rows only where it predicts",
        "neural/clipping/checks.py",
        {"for training in (True, False)]": "for training in (True, True)]"},
        "tests/neural/test_refusals.py -k only_where_it_predicts",
    ),
    Fault(
        "a fit that reads a sensitive time",
        "methods/rows.py",
        {"self.train.times if public_time(self.schema) else None": "self.train.times"},
        "tests/linear/test_privacy.py -k sensitive_time",
    ),
    Fault(
        "one seed's noise on rows with other times",
        "methods/job.py",
        {"rows.times_digest if reads_times": '"" if reads_times'},
        "tests/linear/test_privacy.py -k other_times",
    ),
    Fault(
        "sensitive values counted exactly",
        "linear/sums.py",
        {
            "self._grown(total, math.sqrt(2) * self.most_weight, share)": (
                "Noisy(total(), self._grown(total, math.sqrt(2) * self.most_weight, share).stddev)"
            ),
        },
        "tests/linear/test_privacy.py -k moves_no_sum",
    ),
    Fault(
        "a sensitive number's range found exactly",
        "linear/sums.py",
        {
            "knots.size)[1:]\n\n        return self._noisy(query, math.sqrt(2) *": (
                "knots.size)[1:]\n\n        return self._noisy(query, 1e-6 *"
            ),
        },
        "tests/linear/test_privacy.py -k crowded",
    ),
    Fault(
        "trained towers under a linear model's guarantee",
        "runs/released/ad_model.py",
        {"if model.built and is_trained(": "if not model and is_trained("},
        "tests/linear/test_what_is_trained.py -k covers_no_trained",
    ),
    Fault(
        "a resumed run that costs more than its entry",
        "runs/budget.py",
        {"if costs_more or ": "if "},
        "tests/runs/test_budget.py -k must_cover",
    ),
    Fault(
        "crosses chosen with too little noise",
        "linear/sums.py",
        {"most_weight * math.sqrt(len(candidates))": "most_weight / len(candidates)"},
        "tests/linear/test_privacy.py -k moves_no_sum",
    ),
    Fault(
        "a sensitive cross scored as a public one",
        "linear/sums.py",
        {"np.where(is_public, 1, 2 * point.residuals.largest)": "np.ones(len(candidates))"},
        "tests/linear/test_privacy.py -k score_of_a_cross",
    ),
    Fault(
        "calibration that takes a user for a row",
        "linear/sums.py",
        {"self.most_weight * math.sqrt(1.25)": "math.sqrt(1.25)"},
        "tests/linear/test_privacy.py -k moves_no_sum",
    ),
    Fault(
        "a forward blend whose rows are chosen by a sensitive time",
        "methods/rows.py",
        {"self.train.times if public_time(self.schema) else None": "self.train.times"},
        "tests/linear/test_towers_in_time.py -k sensitive_time",
    ),
    Fault(
        "a forward blend that centres the towers without noise",
        "linear/forward_blend.py",
        {
            "    centre = 0.0\n": "    centre = sums._shards.sum("
            "lambda shard: np.tanh(towers(shard.rows)).mean())\n"
        },
        "tests/linear/test_towers_in_time.py -k neighbour",
    ),
    Fault(
        "predictions that are taken to move one way only",
        "linear/sums.py",
        {"math.sqrt(4 + 1 / 16)": "math.sqrt(1 + 1 / 16)"},
        "tests/linear/test_towers_in_time.py -k predictions_sum",
    ),
    Fault(
        "one seeded noise for towers beside the heads of other times",
        "methods/job.py",
        {"text + self._times_digest + ": "text + "},
        "tests/linear/test_towers_in_time.py -k other_times",
    ),
    Fault(
        "a blend outside the budget",
        "methods/plan.py",
        {"if isinstance(s, SumsStage)": "if isinstance(s, LinearStage)"},
        "tests/linear/test_privacy.py -k add_up",
    ),
    Fault(
        "the linear fit's whole budget for each label",
        "methods/linear_stages.py",
        {"stage.mu / math.sqrt(len(labels))": "stage.mu"},
        "tests/linear/test_privacy.py -k add_up",
    ),
    Fault(
        "the rows' weights summed exactly",
        "linear/labels.py",
        {"max(float(noisy.value),": "max(sums._shards.sum(lambda s: s.rows.weights.sum()),"},
        "tests/linear/test_privacy.py -k weighted",
    ),
    Fault(
        "a holdout by place",
        "data/selection.py",
        {"tickets = lottery.tickets(table)": "tickets = Key.new(0).uniform(len(table))"},
        "tests/data/test_selection.py -k partition_by",
    ),
    Fault(
        "a user's rows kept by place",
        "data/selection.py",
        {"[lottery.tickets(table, owners), owners]": "[Key.new(0).uniform(len(table)), owners]"},
        "tests/data/test_selection.py -k partition_by",
    ),
    Fault(
        "rows with equal public columns told apart by place",
        "data/selection.py",
        {"[key.uniform(len(table)), *groups]": "groups"},
        "tests/data/test_selection.py -k equal_chances",
    ),
    Fault(
        "a long log sampled by place",
        "data/shards.py",
        {"key.derive(n).subset": "Key.new(0).subset"},
        "tests/linear/test_long_logs.py -k secret_coins",
    ),
    Fault(
        "a sweep's key used again after its record was deleted",
        "sweeps/record.py",
        {
            "        if (path / _FILE).exists():\n            earlier": (
                '        if (path / "private/key").exists():\n'
                '            sweep.key = Key((path / "private/key").read_bytes())\n'
                "        if (path / _FILE).exists():\n            earlier"
            )
        },
        "tests/sweeps/test_sweep.py -k deleted_record",
    ),
    Fault(
        "randomized response's whole budget for each label",
        "privacy/label_plans.py",
        {"KaryRandomizedResponse(epsilon, labels,": "KaryRandomizedResponse(epsilon, rows_a_unit,"},
        "tests/privacy/test_label_plans.py -k their_share",
    ),
    Fault(
        "a kernel's norm without its positions' cross terms",
        "neural/clipping/rules/dense.py",
        {"if positions == 1:": "if positions >= 1:"},
        "tests/neural/test_any_layer.py -k attention",
    ),
    Fault(
        "weight decay that shrinks the owed noise twice",
        "privacy/lazy_noise.py",
        {"- 2 * pull * wu": "- 4 * pull * wu"},
        "tests/neural/test_lazy_noise.py -k with_l2",
    ),
    Fault(
        "a device's votes not bounded",
        "privacy/prefix_trie.py",
        {"np.sqrt(by_cell.data / totals)": "np.sqrt(by_cell.data)"},
        "tests/privacy/test_prefix_trie.py -k neighbour",
    ),
    Fault(
        "a user's rows clipped apart",
        "neural/clipping/engines.py",
        {"tf.cast(places < size, tf.float32)": "tf.cast(places < 1, tf.float32)"},
        "tests/neural/test_users.py -k plain_loop",
    ),
    Fault(
        "a user's sum not clipped in a calibrating step",
        "privacy/plans.py",
        {"(bound / np.maximum(norms, bound))": "np.ones(norms.size)"},
        "tests/neural/test_users.py -k 10000_rows",
    ),
    Fault(
        "a heavy user's rows drawn by place",
        "neural/user_weights.py",
        {"coins.choice(size, self.drawn, replace=False)": "np.arange(self.drawn)"},
        "tests/neural/test_users.py -k drawn_evenly",
    ),
    Fault(
        "randomized response on more of a user's rows than are accounted",
        "neural/user_weights.py",
        {"owners + 1), LABEL_ROWS,": "owners + 1), 2 * LABEL_ROWS,"},
        "tests/neural/test_users.py -k eight_rows",
    ),
    Fault(
        "towers that read the id of a protected user",
        "models/ads.py",
        {"as_read(self.schema, public, sensitive)": "public, sensitive"},
        "tests/neural/test_unread.py -k any_kind",
    ),
    Fault(
        "a device's update not clipped",
        "federated/aggregation/mechanism.py",
        {"clip_norm / norms, 1.0)": "1.0, 1.0)"},
        "tests/federated/test_mechanism.py -k clipped_by_itself",
    ),
    Fault(
        "a device's sparse update not clipped",
        "federated/aggregation/mechanism.py",
        {"multiply_no_nan(updates.values, own)": "multiply_no_nan(updates.values, tf.sign(own))"},
        "tests/federated/test_linear.py -k like_rows",
    ),
    Fault(
        "a linear model's totals outside the device's norm",
        "federated/linear/client.py",
        {"owners=tf.repeat(tf.range(tf.size(sizes)),": "owners=tf.repeat(0 * sizes,"},
        "tests/federated/test_linear.py -k like_rows",
    ),
    Fault(
        "a tree whose inner nodes have no noise",
        "federated/aggregation/noise.py",
        {"+ right) + node, source": "+ right) + 0 * node, source"},
        "tests/federated/test_mechanism.py -k closed_form_variance",
    ),
    Fault(
        "BLT noise that cancels too much",
        "federated/aggregation/noise.py",
        {"[scale * buffer for": "[2 * scale * buffer for"},
        "tests/federated/test_mechanism.py -k closed_form_variance",
    ),
    Fault(
        "a copy of a file read beside it",
        "data/ads/scan.py",
        {"len(found.sources) > 1 and": "False and"},
        "tests/data/test_repeats.py -k any_format",
    ),
    Fault(
        "a store that forgets the files that it was prepared from",
        "data/ads/store.py",
        {'"origins": seen.origins': '"origins": []'},
        "tests/data/test_repeats.py -k shares_one",
    ),
    Fault(
        "a table's files known by their suffix",
        "data/storage/tables.py",
        {"File.at(given, size).is_parquet": 'given.path.endswith(".parquet")'},
        "tests/data/test_delta.py -k without_a_suffix",
    ),
    Fault(
        "a failed look for a table's log taken for no log",
        "data/storage/tables.py",
        {"except OSError as error:\n": "except OSError as error:\n                return None\n"},
        "tests/data/test_object_stores.py -k failed_look",
    ),
    Fault(
        "a secure sum's rounding not paid for",
        "federated/aggregation/mechanism.py",
        {"multiplier * plan.norm_inflation *": "multiplier *"},
        "tests/federated/test_mechanism.py -k inflated_norm",
    ),
    Fault(
        "a TFF worker in the caller's network",
        "federated/runtimes/worker.py",
        {"    return not trial.returncode": "    return False"},
        "tests/federated/test_on_tff.py -k this_user_alone",
    ),
    Fault(
        "local training sized by the number of devices",
        "federated/task.py",
        {"if self.sends_nothing:": "if False:"},
        "tests/federated/test_trainer.py -k any_number_of_devices",
    ),
    Fault(
        "a writer without images left out of the schedule",
        "data/images.py",
        {"idle.append(name)": "pass"},
        "tests/federated/test_neighbours.py -k without_images",
    ),
    Fault(
        "a fleet of the users that come first in the file",
        "deploy/records.py",
        {"heapq.nsmallest(count, {*found, *users}, key=_hash)": "[*found, *users][:count]"},
        "tests/federated/test_neighbours.py -k same_users",
    ),
    Fault(
        "a fleet's devices racing for a round's places",
        "deploy/fleet.py",
        {"        device.joined.wait()\n": ""},
        "tests/federated/test_neighbours.py -k join_in_order",
    ),
    Fault(
        "aggregators that each add half the noise",
        "deploy/shares.py",
        {"task.noise_multiplier * SCALE)": "task.noise_multiplier * SCALE / 2)"},
        "tests/deploy/test_protocol.py -k full_noise",
    ),
    Fault(
        "adaptive clipping's count without noise",
        "federated/aggregation/mechanism.py",
        {"noise[-1] * plan.count_noise": "0 * plan.count_noise"},
        "tests/federated/test_mechanism.py -k share_the_budget",
    ),
    Fault(
        "one user in two spellings counted as two",
        "data/formats/user_spellings.py",
        {"if len(repeated):": "if False:"},
        "tests/data/test_doubts.py -k not_two_users",
    ),
    Fault(
        "a date in digits taken for Unix seconds",
        "data/encoding.py",
        {"    doubts.check_times(raw, column, schema)\n": ""},
        "tests/data/test_doubts.py -k same_period",
    ),
    Fault(
        "a budget's filter chosen from a later ancestor's result",
        "runs/budget.py",
        {"if limit.is_renyi_alone and any(": "if not limit and any("},
        "tests/runs/test_budget_filter.py -k charged_later",
    ),
    Fault(
        "other rows of the same users as disjoint",
        "methods/job.py",
        {"parent.require_other_units(rows.unit_fingerprints())": "pass"},
        "tests/runs/test_units.py -k same_units",
    ),
    Fault(
        "the offsets' rule checked on rows that their place chooses",
        "linear/offsets.py",
        {"row_hashes([rows.public[:], rows.sensitive[:]])": "np.arange(len(rows))"},
        "tests/linear/test_users.py -k depend_on_other_users",
    ),
    Fault(
        "a user's rows parted by their place, not their state",
        "linear/offsets.py",
        {"row_hashes([rows.sensitive[:]])": "np.arange(len(rows))"},
        "tests/linear/test_users.py -k depend_on_other_users",
    ),
    Fault(
        "the sensitive features' mean with too low a sensitivity",
        "linear/sums.py",
        {"self.most_weight, share).value /": "self.most_weight / 4, share).value /"},
        "tests/linear/test_little_evidence.py -k neighbour",
    ),
    Fault(
        "a user's likeness not clipped",
        "linear/user_sums.py",
        {
            "np.clip(likeness(_history(shard, by_row)[0]), -1, 1)": (
                "likeness(_history(shard, by_row)[0])"
            ),
        },
        "tests/linear/test_users.py -k small_sums",
    ),
    Fault(
        "personal offsets centred on all users' labels",
        "runs/personal.py",
        {"History(owners, logits, labels,": "History(owners, logits + labels.mean(), labels,"},
        "tests/runs/test_personal.py -k another_users",
    ),
    Fault(
        "users whose encoded ids collide sharing an offset",
        "data/encoding.py",
        {'optional("user", _prints)': 'optional("user", _token)'},
        "tests/runs/test_personal.py -k collide",
    ),
    Fault(
        "a private evaluation by row, with a history",
        "evaluation/evaluate.py",
        {"        _require_whole_users(run)\n": "        pass\n"},
        "tests/evaluation/test_history.py -k smaller_unit",
    ),
    Fault(
        "one noise for evaluations with two histories",
        "evaluation/scored.py",
        {"[self.predictions, self.slices, *": "[self.slices, *"},
        "tests/evaluation/test_history.py -k other_noise",
    ),
    Fault(
        "a long log's sample fitted for free",
        "linear/fit.py",
        {
            "sums.take(_SAMPLE_SHARE).sample(rate)": (
                'sums._over(sums._shards, __import__("copy").copy(sums.budget)).sample(rate)'
            ),
        },
        "tests/linear/test_long_logs.py -k in_the_sample",
    ),
    Fault(
        "a user's rows in several shards",
        "data/shuffle.py",
        {"(ids % np.uint64(count))": "((ids + np.uint64(start)) % np.uint64(count))"},
        "tests/data/test_shards.py -k whole_in_one",
    ),
    Fault(
        "a repeated token counted past the norm 1",
        "linear/sums.py",
        {".with_short_lists()": ""},
        "tests/linear/test_privacy.py -k moves_no_sum",
    ),
    Fault(
        "a resumed fit that draws its journal's noise again",
        "linear/sums.py",
        {"self.budget.spend(share)": "self.budget.remaining -= share"},
        "tests/linear/test_journal.py -k resumed",
    ),
    Fault(
        "a key sent to a cluster",
        "dask_workers.py",
        {"isinstance(value, Key)": "False"},
        "tests/test_cluster.py -k never_sent",
    ),
    Fault(
        "a lane counted twice by a repeated task",
        "dask_workers.py",
        {"map(copy.deepcopy, answers)": "answers"},
        "tests/test_cluster.py -k adding_answers",
    ),
    Fault(
        "a conversion that moves between two cells of the delays, taken for one",
        "linear/sums.py",
        {
            "-1)\n\n        return self._noisy(query, math.sqrt(2) * ": (
                "-1)\n        return self._noisy(query, "
            )
        },
        "tests/sources/test_late.py -k neighbour",
    ),
    Fault(
        "the delays measured outside the budget",
        "methods/plan.py",
        {"mu * math.sqrt(1 - _DELAYS_SHARE)": "mu"},
        "tests/sources/test_late.py -k young_rows_do_not",
    ),
    Fault(
        "no noise for a sensitive column beside randomized labels",
        "methods/trainer.py",
        {"if any(reads) or not outside": "if not outside"},
        "tests/sources/test_randomized.py -k noise_is_added",
    ),
    Fault(
        "one consenting row taken for all of its user's",
        "methods/rows.py",
        {
            "np.asarray(self.train.consents)": (
                "np.isin(self.train.users, self.train.users[self.train.consents])"
            )
        },
        "tests/sources/test_consent.py -k neighbour",
    ),
    Fault(
        "half the draft's noise in simulated totals",
        "totals/plan.py",
        {"return 2 * self.schema.label.bound": "return self.schema.label.bound"},
        "tests/sources/test_totals.py -k drafts_scale",
    ),
    Fault(
        "a user's recurrent norm without its second kernel",
        "neural/clipping/rules/recurrent.py",
        {"(users), of_state,": "(users), 0 * of_state,"},
        "tests/neural/test_any_layer.py -k gru",
    ),
    Fault(
        "one seed's noise on the linear fits of other labels",
        "methods/job.py",
        {"data = self._data_digest if is_sums": "data = '' if is_sums"},
        "tests/linear/test_privacy.py -k whatever_changes",
    ),
    Fault(
        "one seed's noise after other parents",
        "methods/learner.py",
        {"stored = stored_heads(self.heads)": "stored = {}"},
        "tests/linear/test_privacy.py -k whatever_changes",
    ),
    Fault(
        "a timed long log's sample fitted for free",
        "linear/fit.py",
        {"earlier.take(_SAMPLE_SHARE)": for_free("earlier", "_SAMPLE_SHARE")},
        "tests/linear/test_long_logs.py -k long_timed",
    ),
    Fault(
        "a warm start checked for free",
        "linear/fit.py",
        {"sums.take(_START_SHARE)": for_free("sums", "_START_SHARE")},
        "tests/linear/test_privacy.py -k rows-retrained",
    ),
    Fault(
        "a user's mean with too low a sensitivity",
        "linear/user_sums.py",
        {"stddev = self._noisy(query, self": "stddev = self._noisy(query, 0.7 * self"},
        "tests/linear/test_users.py -k small_sums",
    ),
    Fault(
        "a long list past the range of the sensitive mean",
        "linear/sums.py",
        {"max(width, 1e-9), 0, 1)": "max(width, 1e-9), -9, 9)"},
        "tests/linear/test_little_evidence.py -k long_list",
    ),
    Fault(
        "another fit's journal replayed",
        "linear/journal.py",
        {"file.read(len(title)) != title": "not file.read(len(title))"},
        "tests/linear/test_journal.py -k another_fit",
    ),
    Fault(
        "curvatures with too low a sensitivity",
        "linear/sums.py",
        {"math.sqrt(2 * residuals.sensitive_room)": "0.8"},
        "tests/linear/test_privacy.py -k rows-new",
    ),
    Fault(
        "a check's curvatures with too low a sensitivity",
        "linear/sums.py",
        {"of_hessian = math.sqrt(2) *": "of_hessian = 0.5 *"},
        "tests/linear/test_privacy.py -k a_checks_sums",
    ),
    Fault(
        "a sample that parts a user's rows",
        "data/shards.py",
        {"rows = np.flatnonzero(np.isin(owners, owners[rows[is_first[rows]]]))": "pass"},
        "tests/linear/test_long_logs.py -k secret_coins",
    ),
    Fault(
        "a linear fit that reads the id of a protected user",
        "methods/rows.py",
        {"replace(schema, unread=tuple(ids))": "schema"},
        "tests/runs/test_units.py -k the_unit_is_the_user",
    ),
    Fault(
        "a linear fit by row that is stated by user",
        "methods/rows.py",
        {"table, bool(self.user_column), self.unit": "table, False, self.unit"},
        "tests/runs/test_units.py -k 10000_rows",
    ),
    Fault(
        "shards by periods that start at their first row",
        "data/shuffle.py",
        {"np.asarray(rows.times))": "rows.times - np.min(rows.times))"},
        "tests/data/test_shards.py -k whole_in_one",
    ),
    Fault(
        "personal offsets written into a release",
        "runs/offset_table.py",
        {"    require_outside_release(path)\n": ""},
        "tests/runs/test_personal.py -k into_a_release",
    ),
    Fault(
        "resumed refreshes under one seed counted once",
        "methods/calibration.py",
        {'"run id", rows.digest': '"run id"'},
        "tests/commands/test_calibrate.py -k two_resumed",
    ),
    Fault(
        "the delays' sums by logit with too low a sensitivity",
        "linear/sums.py",
        {"math.sqrt(6)": "math.sqrt(3)"},
        "tests/sources/test_late.py -k sums_by_logit",
    ),
    Fault(
        "one seed's noise on late labels at other times",
        "methods/rows.py",
        {"[times, *as_of]": "[times]"},
        "tests/sources/test_late.py -k under_one_seed",
    ),
    Fault(
        "consenting users' weights by a rule of all users",
        "methods/linear_stages.py",
        {"exact = sums.of(rows,": "exact = sums.of(self.rows,"},
        "tests/sources/test_consent.py -k without_noise_reads",
    ),
    Fault(
        "towers that take every row to consent",
        "methods/towers.py",
        {"table.consents & table.is_labelled()": "table.is_labelled()"},
        "tests/sources/test_consent.py -k towers_train",
    ),
    Fault(
        "a true label taken for randomized",
        "data/schema.py",
        {"all(label.randomized": "any(label.randomized"},
        "tests/sources/test_randomized.py -k every_label",
    ),
    Fault(
        "randomized labels whose epsilons are not added",
        "methods/plan.py",
        {"of_a_row = sum(": "of_a_row = max("},
        "tests/sources/test_randomized.py -k every_label",
    ),
    Fault(
        "a user's randomized labels stated as one",
        "methods/hybrid.py",
        {"(facts.label_rows[1])": "(1)"},
        "tests/sources/test_randomized.py -k every_label",
    ),
    Fault(
        "a label phase's sums that take a user for a row",
        "neural/phases/label_dp.py",
        {"rows, most_rows, is_plain)": "rows, 1, is_plain)"},
        "tests/neural/test_calibration.py -k told_its_unit",
    ),
    Fault(
        "masked rows counted exactly",
        "neural/phases/label_dp.py",
        {"rows, most_rows, is_plain)": "rows, most_rows, True)"},
        "tests/neural/test_calibration.py -k told_its_unit",
    ),
    Fault(
        "slices that share one noise",
        "evaluation/evaluate.py",
        {'f"slice {value}"': '"slice"'},
        "tests/evaluation/test_evaluate.py -k two_slices",
    ),
    Fault(
        "private slices by an ignored column",
        "evaluation/evaluate.py",
        {' and c.kind != "ignored")': ")"},
        "tests/evaluation/test_evaluate.py -k two_slices",
    ),
    Fault(
        "simulated totals that share one noise",
        "totals/plan.py",
        {"derive(table.name, aggregator)": "derive(aggregator)"},
        "tests/sources/test_totals.py -k noise_of_its_own",
    ),
    Fault(
        "a once public column that totals' budget protects",
        "runs/charge.py",
        {'roles |= dict.fromkeys(self.statement.once_public, "public")': "pass"},
        "tests/sources/test_totals.py -k stays_so",
    ),
    Fault(
        "the rows of totals as disjoint from themselves",
        "methods/from_totals.py",
        {"(digests,)": "()"},
        "tests/sources/test_totals.py -k not_disjoint",
    ),
    Fault(
        "a seed in a pickled estimator",
        "estimators.py",
        {'state | {"random_state": None}': "state"},
        "tests/test_estimators.py -k pickle_holds",
    ),
    Fault(
        "an explanation's shares from an exact count",
        "linear/fit.py",
        {"facts = self.labels.count": f"facts = {EXACT_POSITIVES}"},
        "tests/linear/test_privacy.py -k rows-new",
    ),
    Fault(
        "a posterior that is no label",
        "linear/channel.py",
        {"return labels * if_one +": "return 3 * labels * if_one +"},
        "tests/sources/test_late.py -k posterior_is",
    ),
    Fault(
        "the delays beside towers measured for free",
        "methods/hybrid.py",
        {"calibrate, mu)": "calibrate, 0.0)"},
        "tests/sources/test_late.py -k towers_are_not",
    ),
    Fault(
        "a plan's earlier run left out of the totals' statement",
        "methods/from_totals.py",
        {"if origin := plan.origin:": "if origin := None:"},
        "tests/sources/test_totals.py -k cost_is_carried",
    ),
    Fault(
        "a schema's users protected by row",
        "methods/unit_choice.py",
        {"declared.name if declared and private else None": "None"},
        "tests/runs/test_units.py -k the_unit_is_the_user",
    ),
    Fault(
        "a control fit that reads protected rows without noise",
        "methods/linear_stages.py",
        {"sums.of(consenting, alike,": "sums.of(rows, alike,"},
        "tests/sources/test_consent.py -k without_noise_reads",
    ),
]


def caught_by(check: str, folder: Path) -> str | None:
    """What refutes the code in `folder`. A crash catches nothing."""
    is_audit = check.startswith("audit")
    program = (
        ["dpads"] if is_audit else ["pytest", "-x", "-q", "--tb=line", "-p", "no:cacheprovider"]
    )
    with tempfile.TemporaryFile("w+") as output:
        subprocess.run(
            [sys.executable, "-m", *program, *check.split()],
            cwd=folder,
            env={**os.environ, "PYTHONPATH": str(folder), "COLUMNS": "300"},
            stdout=output,
            stderr=output,
        )
        output.seek(0)
        said = output.read()
    if "REFUTED" in said:
        claim, bound = (
            re.search(rf"epsilon {n} +(\S+)", said)[1] for n in ("claimed", "lower bound")
        )
        return f"`dpads {check}`: epsilon is at least {bound}, against a claim of {claim}"
    failed = re.search(rf"FAILED (\S+).* - {_FAILURES}", said)
    if not failed and not re.search(r"is not refuted|\d+ passed", said):
        raise click.ClickException(f"{check} did not run:\n{said[-2000:]}")
    return failed and failed[1]


@click.command(help=__doc__)
@click.option("--control", is_flag=True, help="First run each check on the code as it is.")
def main(control: bool) -> None:
    missed = 0
    for check in dict.fromkeys(fault.check for fault in FAULTS) if control else ():
        if caught_by(check, ROOT):
            raise click.ClickException(f"{check} fails without any fault.")
    for fault in FAULTS:
        with tempfile.TemporaryDirectory() as name:
            for part in ("dpads", "tests"):
                shutil.copytree(ROOT / part, Path(name, part))
            shutil.copy(ROOT / "pyproject.toml", name)
            Path(name, "dpads", fault.file).write_text(fault.planted())
            catcher = caught_by(fault.check, Path(name))
        missed += not catcher
        click.echo(f"| {fault.name} | {catcher or 'NOT CAUGHT'} |")
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
