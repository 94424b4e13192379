"""Ways of training that are sound get no warning, and slips get theirs at the right line."""

import pytest
from scripts import problems, run

LOSS = "F.mse_loss(model(x), y)"

SOUND = {
    "accumulation": f"""
        for i in range(1003):
            ({LOSS} / 4).backward()
            if (i + 1) % 4 == 0:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
        """,
    "gradients set to None by hand, and a manual update": f"""
        for i in range(50):
            {LOSS}.backward()
            with torch.no_grad():
                for p in model.parameters():
                    p -= 0.1 * p.grad
                    p.grad = None
        """,
    "a closure": f"""
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2)
        def closure():
            optimizer.zero_grad()
            loss = {LOSS}
            loss.backward()
            return loss
        for i in range(3):
            optimizer.step(closure)
        """,
    "two players": """
        critic = nn.Linear(1, 1)
        theirs = torch.optim.Adam(critic.parameters())
        for i in range(500):
            fake = model(x)
            theirs.zero_grad()
            (critic(fake.detach()).mean() - critic(y).mean()).backward()
            theirs.step()
            if i % 5 == 0:
                optimizer.zero_grad()
                (-critic(fake).mean()).backward()
                optimizer.step()
        """,
    "a target network": """
        model[2] = nn.Identity()
        target = copy.deepcopy(model)
        for i in range(5000):
            with torch.no_grad():
                wanted = y + 0.9 * target(x)
            step(x, wanted)
            if i % 1000 == 0:
                target.load_state_dict(model.state_dict())
        """,
    "an attack on the input": f"""
        for i in range(20):
            x.requires_grad_()
            {LOSS}.backward()
            step((x + 0.1 * x.grad.sign()).detach())
        """,
    "a second backward with the graph kept": """
        for i in range(5):
            out = model(x)
            optimizer.zero_grad()
            out.mean().backward(retain_graph=True)
            F.mse_loss(out, y).backward()
            optimizer.step()
        """,
    "a scaler": f"""
        model.cuda()
        x, y, scaler = x.cuda(), y.cuda(), torch.amp.GradScaler()
        for i in range(100):
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                loss = {LOSS}
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
        """,
    "one cycle over all steps": """
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, 0.1, epochs=30, steps_per_epoch=700)
        for epoch in range(30):
            for i in range(700):
                step()
                schedule.step()
        """,
    "early stopping on a saved copy": f"""
        best, waited = float("inf"), 0
        for epoch in range(200):
            model.train()
            for i in range(100):
                step()
            model.eval()
            with torch.no_grad():
                score = {LOSS}.item()
            if score < best:
                best, waited, weights = score, 0, copy.deepcopy(model.state_dict())
            elif (waited := waited + 1) > 5:
                break
        model.load_state_dict(weights)
        """,
    "a new optimizer for each fold": """
        for fold in range(5):
            model = nn.Sequential(nn.Linear(8, 1))
            optimizer = torch.optim.Adam(model.parameters())
            for i in range(300):
                step()
        """,
    "outputs kept for one episode": """
        for episode in range(5):
            moves = [model(x) for t in range(4)]
            losses = []
            for move in moves:
                losses.append(move.mean())
            optimizer.zero_grad()
            torch.stack(losses).sum().backward()
            optimizer.step()
        """,
    "losses summed over a sequence": f"""
        for i in range(50):
            total = 0
            for t in range(6):
                total = total + {LOSS}
            optimizer.zero_grad()
            total.backward()
            optimizer.step()
        """,
}

SLIPS = {
    "missing-zero-grad": f"""
        other = torch.optim.SGD(nn.Linear(1, 1).parameters())
        for i in range(100):
            other.zero_grad()
            {LOSS}.backward()  # here
            optimizer.step()
        """,
    "gradients-discarded": f"""
        for i in range(100):
            optimizer.zero_grad()
            {LOSS}.backward()  # here
            if i % 4 == 3:
                optimizer.step()
        """,
    "optimizer-recreated": """
        for epoch in range(100):
            optimizer = torch.optim.Adam(model.parameters())  # here
            for i in range(100):
                step()
        """,
    "scheduler-misuse": """
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 30)
        for epoch in range(90):
            for i in range(1000):
                step()
                schedule.step()  # here
        """,
    "backward-twice": """
        state = torch.zeros(32, 1)
        for i in range(100):
            state = (state + model(x)).tanh()
            optimizer.zero_grad()
            F.mse_loss(state, y).backward()  # here
            optimizer.step()
        """,
    "script-raises": """
        for epoch in range(90):
            step()
        torch.save(model.state_dict(), "absent/model.pt")  # here
        """,
}


@pytest.mark.parametrize("name", SOUND)
def test_sound_training_has_no_warning(tmp_path, name):
    report = run(tmp_path, SOUND[name])
    assert report.complete and problems(report) == []


def test_each_players_table_is_of_its_own_backward(tmp_path):
    models = run(tmp_path, SOUND["two players"]).models
    assert models[0].report.layers[0].total_saved_bytes > 0


@pytest.mark.parametrize("rule", SLIPS)
def test_a_slip_is_found_at_its_line(tmp_path, rule):
    ((found, source),) = problems(run(tmp_path, SLIPS[rule]))
    assert found == rule and source.endswith("# here")
