import numpy as np
import pytest

from stallscope.core.errors import InputError
from stallscope.schedulers.calibration.arrivals import read_arrivals
from support import public_data

SAME = [
    "TIMESTAMP,tokens\n2026-03-01 23:59:58.2500000,1\n2026-03-01 23:59:59.75,2\n2026-03-02 00:00:01,3",
    "\ufeffRequests, by time\r\n\r\nid;Time stamp\r\n1;13.03.2026 23:59:58,25\r\n;\r\n2;13.03.2026 23:59:59,75\r\n"
    "3;14.03.2026 00:00:01\r\n",
    "Date\tTime\n3/13/26\t11:59:58.25 PM\n3/13/26\t11:59:59.75 PM\n3/14/26\t12:00:01 AM\n",
    'created_at\n"Mar 1, 2026 10:00:00.25"\n"Mar 1, 2026 10:00:01.75"\n"Mar 1, 2026 10:00:03"\n',
    "ts\n2026-03-01T10:00:03Z\n2026-03-01T11:00:00.25+01:00\n2026-03-01T10:00:01.75Z\n",
    "time\n01/02/2026 10:00:00.25\n01/02/2026 10:00:01.75\n01/02/2026 10:00:03\n",
    "time\n23:59:58.25\n23:59:59.75\n00:00:01\n",
    "timestamp\n1772359200250\n1772359201750\ntimestamp\n1772359203000\n",
    'timestamp\n"1,772,359,200.25"\n"1,772,359,201.75"\n"1,772,359,203.00"\n',
    "timestamp\n46082.5\n46082.5000173611\n46082.5000318287\n",
    "Arrival time (ms)\n0\n1500\n2750\n",
    "time,tokens\nms,count\n0,1\n1500,1\n2750,1\nTotal,3\n",
    "id,time,tokens\n1,0.25,1\n2,1.75,1\n3,3,1\nTotal,5,3\nAverage:,1.67,1\n",
    "time,tokens\n,-\n0.25,1\n1.75,1\n3,1\n",
    "time,prompt\n0.25,a\0b\n1.75,c\n3,d\n",
    "time\n0,25\n1,75\n3\n",
    "Arrivals\ntime\n0.25\n1.75\n3\n",
    "# a comment\n0.25\n1.75\n3\n",
    "2026-03-01 10:00:00.25,7\n2026-03-01 10:00:01.75,8\n2026-03-01 10:00:03,9\n",
]


def read(tmp_path, text, **options):
    (tmp_path / "a.csv").write_bytes(text.encode())
    return read_arrivals(tmp_path / "a.csv", **options)


@pytest.mark.parametrize("text", SAME)
def test_every_spelling_gives_the_same_arrivals(tmp_path, text):
    assert read(tmp_path, text) == pytest.approx([0, 1.5, 2.75], abs=1e-4)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("time\nNaN\n1.5\n2\n", "line 2: 'NaN'"),
        ("time\n1.5\n#VALUE!\n2\n", "line 3"),
        ("time\n", "no rows"),
        ("a,b\n1,2\n", "--column"),
        ("time\n1.5\nsoon\n2\n", "line 3: 'soon'"),
        ("time\n1.5\n1e999\n", "line 3"),
        ("id,time\n1,10:00:00.5\n2,\n3,10:00:01\n", "line 3"),
        ("time\n2026-03-01 10:00:00.5\n2026-03-01\n", "line 3"),
        ("time\n01/02/2026 23:59:59.5\n02/02/2026 00:00:01\n", "--day-first"),
        ("time\n0\n1500\n2750\n", "--time-unit"),
        ("time\n3/1/2026 10:00\n3/1/2026 10:00\n3/1/2026 10:01\n3/1/2026 10:03\n", "no seconds"),
        pytest.param("time\n" + "2.5\n" * 20 + "50\n", "line 22: '50' is the sum", id="total"),
        pytest.param("time\n" + "1\r" * 1_000_001, "1,000,000 lines", id="many lines"),
        pytest.param("time\n10:00:01\n1" + " _" * 50_000 + "1\n", "line 3: .* too long", id="long time"),
        ("t\0i\0m\0e\0", "UTF-8"),
    ],
)
def test_what_cannot_be_read_for_sure_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


def test_options_settle_what_is_ambiguous(tmp_path):
    text = "when\n01/02/2026 23:59:59.5\n02/02/2026 00:00:01\n"
    assert read(tmp_path, text, column="When", day_first=True).tolist() == [0, 1.5]
    assert read(tmp_path, "time\n0\n1500\n", unit="ms").tolist() == [0, 1.5]


def test_whole_seconds_do_not_become_crowds(tmp_path):
    arrivals_s = read(tmp_path, "time\n" + "5\n" * 50 + "6\n" * 50)
    assert np.diff(arrivals_s).min() > 0
    assert 1.9 < arrivals_s[-1] < 2


def test_azures_trace():
    arrivals_s = read_arrivals(public_data("arrivals-azure-2023") / "AzureLLMInferenceTrace_code.csv")
    assert (len(arrivals_s), round(arrivals_s[-1], 3)) == (8819, 3435.948)
