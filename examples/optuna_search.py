"""Searches for a learning rate with Optuna: pip install optuna, then python examples/optuna_search.py"""

import argparse

import optuna

import trainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--data", default="gin/samples/support_train.csv")
    parser.add_argument("--folder", default="runs/search")
    parser.add_argument("--trials", type=int, default=8)
    parser.add_argument("--epochs", type=int, default=10)
    options = parser.parse_args()

    def objective(trial: optuna.Trial) -> float:
        rate = trial.suggest_float("learning_rate", 1e-5, 1e-2, log=True)
        # The sampler is seeded, so a search that is run again finds its finished trials in their folders.
        folder = f"{options.folder}/rate-{rate!r}"
        trial.set_user_attr("folder", folder)
        model = trainer.train(
            "classification",
            model=options.model,
            train=options.data,
            output_dir=folder,
            eval_share=0.2,
            epochs=options.epochs,
            learning_rate=rate,
        )
        return model.scores["loss"]

    study = optuna.create_study(direction="minimize", sampler=optuna.samplers.TPESampler(seed=0))
    study.optimize(objective, n_trials=options.trials)
    best = study.best_trial
    print(f"The best rate is {best.params['learning_rate']:.2e}. Its run is in {best.user_attrs['folder']}")


if __name__ == "__main__":
    main()
